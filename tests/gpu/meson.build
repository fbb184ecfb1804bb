gpu_tests = executable(
  'gpu_tests',
  '../support/checks.cpp',
  'cuda_test.cpp',
  'cuda_training_test.cpp',
  kwargs: suite,
)
test('gpu', gpu_tests, protocol: 'gtest', timeout: 600)
alias_target('gpu_checks', gpu_tests, coverage_tests)
