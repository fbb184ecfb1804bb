gtest = [
  dependency('gtest', main: true, include_type: 'system'),
  dependency('gmock', include_type: 'system'),
]
test_deps = [blockgraph_dep, examples_dep, gtest, dependency('spdlog', include_type: 'system')]
json = dependency('nlohmann_json', include_type: 'system')
suite = {
  'cpp_args': ['-g1', '-DBLOCKGRAPH_RELEASED="@0@"'.format(meson.current_source_dir() / 'released')],
  'cpp_pch': meson.current_source_dir() / 'pch/tests.h',
  'dependencies': [test_deps, json, png],
  'include_directories': include_directories('.'),
  'override_options': ['optimization=0', 'unity=on', 'unity_size=3'],
}

unit_tests = executable(
  'unit_tests',
  'support/checks.cpp',
  'scope/placement/placement_test.cpp',
  'scope/scope_test.cpp',
  'blocks/block_test.cpp',
  'blocks/models_test.cpp',
  'scope/placement/example_placement_test.cpp',
  'lazy/trace/autograd_test.cpp',
  'lazy/graph/graph_test.cpp',
  'lazy/trace/idioms_test.cpp',
  'lazy/members/members_test.cpp',
  'lazy/trace/reads_test.cpp',
  'lazy/defer/deferred_test.cpp',
  'blocks/signature_test.cpp',
  'blocks/summary_test.cpp',
  'blocks/weights/weights_test.cpp',
  'lazy/members/state_test.cpp',
  'lazy/members/pointees_test.cpp',
  'lazy/trace/settings_test.cpp',
  'blocks/weights/released_test.cpp',
  kwargs: suite,
)
test('unit', unit_tests, protocol: 'gtest', timeout: 600)

training_tests = executable(
  'training_tests',
  'support/checks.cpp',
  'lazy/run/checkpoint_test.cpp',
  'lazy/planning/planning_test.cpp',
  'lazy/pipeline/pipeline_test.cpp',
  'lazy/pipeline/ranks_test.cpp',
  'lazy/pipeline/pipeline_memory_test.cpp',
  kwargs: suite,
)
test('training', training_tests, protocol: 'gtest', timeout: 600, is_parallel: false)

live_tests = executable(
  'live_tests',
  'support/checks.cpp',
  'lazy/live/live_test.cpp',
  'lazy/live/live_checkpoint_test.cpp',
  'lazy/trace/value_dependence_test.cpp',
  'lazy/live/verify_test.cpp',
  'lazy/pipeline/pipeline_state_test.cpp',
  kwargs: suite,
)
test('live', live_tests, protocol: 'gtest', timeout: 600)
test('moe_example', moe, args: [meson.current_build_dir() / 'moe'], timeout: 600)

# Without PIE, heap addresses are small enough to pass for plain numbers.
state_tests = executable(
  'state_tests',
  'support/checks.cpp',
  'lazy/members/ordinary_state_test.cpp',
  link_args: '-no-pie',
  kwargs: suite,
)
sights = {'glibc': {}, 'denied': {}}
jemalloc = dependency('jemalloc', required: false)
if jemalloc.found() and 'address' not in get_option('b_sanitize')
  sights += {'jemalloc': {'LD_PRELOAD': jemalloc.get_variable('libdir') / 'libjemalloc.so'}}
endif
foreach name, variables : sights
  test(
    'state_' + name,
    state_tests,
    env: variables + {'BLOCKGRAPH_TEST_SIGHT': name},
    protocol: 'gtest',
    timeout: 600,
  )
endforeach

graph_tests = executable(
  'graph_tests',
  'support/checks.cpp',
  'lazy/passes/toolkit_test.cpp',
  'lazy/passes/passes_test.cpp',
  'lazy/inference/inference_test.cpp',
  kwargs: suite,
)
test('graph', graph_tests, protocol: 'gtest', timeout: 600)
test('own_pass_example', own_pass)
# On a text that stays as it is, since a spike in the loss magnifies rounding.
test('train_example', train, args: ['--steps', '20', '--compare', files('../LICENSE')], timeout: 600)

draw_tests = executable(
  'draw_tests',
  'support/checks.cpp',
  'support/browser.cpp',
  'lazy/draw/page_test.cpp',
  'lazy/draw/draw_test.cpp',
  'lazy/draw/profile_test.cpp',
  'lazy/draw/timeline_test.cpp',
  kwargs: suite,
)
test('draw', draw_tests, protocol: 'gtest', timeout: 600)

inspection_tests = executable(
  'inspection_tests',
  'support/checks.cpp',
  'lazy/draw/backward/draw_backward_test.cpp',
  'lazy/draw/activations/draw_activations_test.cpp',
  kwargs: suite,
)
test('inspection', inspection_tests, protocol: 'gtest', timeout: 600)
test('inspect_example', inspect, args: [meson.current_build_dir() / 'inspect'])

# The library hides these, so they are compiled in.
internal_tests = executable(
  'internal_tests',
  '../blocks/weights/safetensors_files.cpp',
  '../blocks/weights/safetensors_format.cpp',
  '../blocks/weights/safetensors_json.cpp',
  '../blocks/weights/safetensors_read.cpp',
  '../blocks/weights/safetensors_write.cpp',
  '../lazy/pipeline/schedule.cpp',
  '../lazy/defer/twister.cpp',
  'blocks/weights/safetensors_test.cpp',
  'lazy/pipeline/schedule_test.cpp',
  'lazy/defer/twister_test.cpp',
  dependencies: [headers, helpers, gtest],
  override_options: ['optimization=1', 'unity=on', 'unity_size=16'],
)
test('internal', internal_tests, protocol: 'gtest', timeout: 600)

# Placement depends on how the user's code was compiled, so the same tests run in each such way.
optimised = static_library(
  'optimised_placement',
  'support/checks.cpp',
  'scope/placement/placement_test.cpp',
  'scope/placement/example_placement_test.cpp',
  cpp_args: '-g1',
  dependencies: test_deps,
  override_options: ['optimization=3', 'unity=on'],
)
foreach name, strip : {'O3': [], 'no_debug_info': ['-Wl,-S'], 'stripped': ['-s']}
  test(
    'placement_' + name,
    executable('placement_' + name, link_whole: optimised, link_args: strip, dependencies: test_deps),
    args: strip == [] ? [] : ['--gtest_filter=ExamplePlacement.*'],
    env: strip == [] ? {} : {'STRIPPED': '1'},
    protocol: 'gtest',
    timeout: 600,
  )
endforeach

test(
  'install',
  find_program('install_test.sh'),
  args: [meson.project_source_root(), meson.project_build_root()],
  depends: library,
  timeout: 600,
)

benchmark(
  'bench',
  executable(
    'benchmarks',
    'bench/bench.cpp',
    'support/browser.cpp',
    cpp_args: '-g1',
    dependencies: [blockgraph_dep, examples_dep, json],
  ),
  timeout: 1200,
)
benchmark(
  'live',
  executable('live_benchmarks', 'bench/live.cpp', cpp_args: '-g1', dependencies: [blockgraph_dep, examples_dep]),
  timeout: 1200,
)
foreach name : ['training', 'inference']
  executable(
    name + '_benchmarks',
    'bench' / name + '.cpp',
    cpp_args: '-g1',
    dependencies: [blockgraph_dep, examples_dep],
  )
endforeach

subdir('coverage')
subdir('docs')
subdir('gpu')
