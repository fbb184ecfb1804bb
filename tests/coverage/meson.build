coverage_tests = executable(
  'coverage_tests',
  'module_cases.cpp',
  'functional_cases.cpp',
  'tensor_cases.cpp',
  '../support/checks.cpp',
  'harness.cpp',
  'effects_test.cpp',
  'custom_op_test.cpp',
  'program_test.cpp',
  'refusal_test.cpp',
  cpp_args: '-g1',
  cpp_pch: '../pch/tests.h',
  include_directories: '..',
  dependencies: test_deps,
  override_options: unoptimised,
)
test('coverage', coverage_tests, protocol: 'gtest', timeout: 600)
