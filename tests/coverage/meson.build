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
  'cuda_rules_test.cpp',
  kwargs: suite,
)
test('coverage', coverage_tests, protocol: 'gtest', timeout: 600)
