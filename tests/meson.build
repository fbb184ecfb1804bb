gtest = [
  dependency('gtest', main: true, include_type: 'system'),
  dependency('gmock', include_type: 'system'),
]
png = dependency('libpng', include_type: 'system')
json = dependency('nlohmann_json', include_type: 'system')
examples_dep = declare_dependency(include_directories: '../examples')
test_deps = [blockgraph_dep, examples_dep, gtest, helpers]

# Each of these is a program, NAME_tests. Each inner list is compiled as one unit. A further unit
# costs about as much as a large source, so a list is split only where another program needs a part
# of it, or where it would take a minute to compile.
suites = {
  'coverage': [
    ['coverage/module_cases', 'coverage/functional_cases', 'coverage/tensor_cases', 'coverage/inputs'],
    [
      'coverage/harness',
      'coverage/effects_test',
      'coverage/custom_op_test',
      'coverage/program_test',
      'coverage/refusal_test',
      'coverage/cuda_rules_test',
    ],
  ],
  'unit': [
    [
      'scope/scope_test',
      'scope/placement/placement_test',
      'scope/placement/example_placement_test',
      'lazy/graph/graph_test',
      'lazy/defer/deferred_test',
      'borrowed_test',
      'lazy/trace/autograd_test',
      'lazy/trace/idioms_test',
      'lazy/trace/reads_test',
      'lazy/trace/settings_test',
      'lazy/members/members_test',
      'blocks/trace/every_call_test',
      'lazy/members/state_test',
    ],
    [
      'blocks/block_test',
      'blocks/models_test',
      'blocks/trace/signature_test',
      'blocks/plan/summary_test',
      'blocks/weights/released_test',
      'blocks/weights/weights_test',
      'blocks/weights/matching_test',
      'blocks/weights/pytorch_files_test',
      'lazy/defer/constructors_test',
      'scope/placement/generated_placement_test',
      'blocks/weights/advice_test',
      'blocks/weights/reparametrizations_test',
      'blocks/weights/saved_keys_test',
    ],
  ],
  'training': [
    [
      'lazy/checkpoint/checkpoint_test',
      'blocks/plan/planning_test',
      'lazy/pipeline/pipeline_test',
      'lazy/pipeline/ranks_test',
      'lazy/pipeline/pipeline_memory_test',
    ],
  ],
  'scale': [
    [
      'lazy/pipeline/everyday_test',
      'lazy/pipeline/zero_bubble_test',
      'blocks/plan/training_plan_test',
      'lazy/distributed/replicas_test',
      'lazy/distributed/sharding_test',
      'blocks/train/resume_test',
    ],
  ],
  'steps': [
    [
      'blocks/train/any_model_test',
      'blocks/train/defaults_test',
      'blocks/train/gather_test',
      'blocks/train/training_state_test',
      'lazy/distributed/synced_norm_test',
    ],
  ],
  'live': [
    [
      'lazy/live/live_test',
      'lazy/checkpoint/live_checkpoint_test',
      'lazy/live/verify_test',
      'lazy/trace/value_dependence_test',
      'lazy/pipeline/pipeline_state_test',
    ],
  ],
  'hooks': [
    [
      'lazy/hooks/hooks_test',
      'lazy/hooks/borders_test',
      'lazy/hooks/hooks_everywhere_test',
      'blocks/builders_test',
      'blocks/inspect/inspection_test',
    ],
  ],
  'fast': [
    [
      'lazy/fast/gradients_test',
      'lazy/fast/fast_kernels_test',
      'lazy/hooks/precision_test',
      'blocks/train/fused_step_test',
      'blocks/serve/served_precision_test',
    ],
  ],
  'exported': [
    [
      'blocks/exported/exported_test',
      'blocks/exported/refusals_test',
      'blocks/exported/tools_test',
      'blocks/exported/scripted_test',
      'blocks/exported/compare_test',
    ],
  ],
  'state': [['lazy/members/ordinary_state_test']],
  'graph': [
    [
      'lazy/dims/dims_test',
      'lazy/passes/toolkit_test',
      'lazy/passes/passes_test',
      'lazy/inference/inference_test',
      'lazy/kernels/fusion_test',
      'blocks/serve/serving_test',
    ],
  ],
  'draw': [
    [
      'support/browser',
      'lazy/draw/draw_test',
      'lazy/draw/page_test',
      'lazy/draw/profile_test',
      'lazy/draw/timeline_test',
      'lazy/draw/loops_test',
      'lazy/draw/backward/draw_backward_test',
      'lazy/draw/activations/draw_activations_test',
    ],
  ],
  'internal': [
    [
      'scope/platform/platform_test',
      'lazy/graph/op_facts_test',
      'lazy/defer/twister_test',
      'lazy/dims/formula_search_test',
      'lazy/distributed/launch_test',
      'lazy/pipeline/schedule_test',
      'lazy/kernels/steps_test',
      'lazy/kernels/products_test',
      'lazy/kernels/windows_test',
      'blocks/weights/safetensors_test',
    ],
  ],
  'device': [
    [
      'device/fake_runtime',
      'device/fake_kernels',
      'device/fake_device_test',
      'device/device_test',
      'device/device_pipeline_test',
      'device/device_replicas_test',
    ],
  ],
  'gpu': [['gpu/cuda_test', 'gpu/cuda_training_test']],
}

# What blockgraph-onnx writes is run in ONNX Runtime.
onnx_deps = []
if has_onnx
  onnx_deps = [blockgraph_onnx_dep, cpp.find_library('onnxruntime', dirs: helper_folders), onnx, protobuf]
  suites += {
    'onnx': [
      [
        'lazy/onnx/onnx_coverage_test',
        'lazy/onnx/onnx_models_test',
        'lazy/onnx/onnx_export_test',
        'lazy/onnx/onnx_idioms_test',
        'support/onnx_files',
        'support/onnx_manual',
        'lazy/onnx/rule_cases',
        'lazy/onnx/hard_values',
        'lazy/onnx/onnx_rules_test',
        'lazy/onnx/onnx_manual_test',
        'blocks/exported/onnx_test',
      ],
    ],
  }
endif

suite_units = {}
compiled = []
foreach name, units : suites
  generated = []
  foreach unit : units
    includes = ''
    foreach source : unit
      includes += '#include "@0@.cpp"\n'.format(meson.current_source_dir() / source)
    endforeach
    generated += configure_file(
      input: unit_template,
      output: 'unit_@0@_@1@.cpp'.format(name, generated.length()),
      configuration: {'INCLUDES': includes},
    )
  endforeach
  suite_units += {name: generated}
  compiled += generated
endforeach

example_sources = {}
foreach name : ['demo', 'embed', 'generate', 'grad_cam', 'inspect', 'llama', 'lora', 'moe', 'own_pass', 'pictures', 'pretrained', 'train']
  example_sources += {name: files('../examples' / name + '.cpp')}
  compiled += example_sources[name]
endforeach
if has_onnx
  foreach name : ['export', 'export_dynamic']
    example_sources += {name: files('../examples' / name + '.cpp')}
    compiled += example_sources[name]
  endforeach
endif
compiled += files('reference/hooked.cpp', 'reference/lowered.cpp')
subdir('docs')

# A precompiled header belongs to one target and takes half a minute. So one target compiles the tests,
# the examples and the manual, and each program takes its objects from there.
objects = static_library(
  'objects',
  compiled,
  'support/checks.cpp',
  doc_sources['manual'],
  doc_sources['tutorial'],
  cpp_args: [
    '-g1',
    # Without optimisation, GCC would otherwise emit libtorch's unused static functions and data.
    cpp.get_id() == 'gcc' ? '-ftoplevel-reorder' : [],
    '-DBLOCKGRAPH_DOCS="@0@"'.format(meson.project_source_root() / 'docs'),
    '-DBLOCKGRAPH_RELEASED="@0@"'.format(meson.current_source_dir() / 'released'),
  ],
  cpp_pch: 'pch/tests.h',
  dependencies: [test_deps, onnx_deps],
  override_options: ['optimization=0', 'unity=off'],
  pic: false,
)

test_programs = {}
foreach name, units : suite_units
  # The internal tests call what the library hides, so they take its objects.
  internal = name == 'internal'
  program = executable(
    name + '_tests',
    objects: [
      objects.extract_objects(units, 'support/checks.cpp'),
      name == 'onnx' ? objects.extract_objects(suite_units['coverage'][0]) : [],
      internal ? library.extract_all_objects(recursive: false) : [],
    ],
    dependencies: internal ? [headers, helpers, gtest] : [test_deps, {'onnx': onnx_deps}.get(name, [])],
    # Without PIE, heap addresses are small enough to pass for plain numbers.
    link_args: name == 'state' ? '-no-pie' : [],
    link_language: 'cpp',
  )
  test_programs += {name: program}
  if name != 'state'
    test(
      name,
      program,
      env: {'ORT_DISABLE_TELEMETRY': '1'},
      is_parallel: name not in ['training', 'scale', 'steps'],
      protocol: 'gtest',
      timeout: 900,
    )
  endif
endforeach
foreach name : ['hooked', 'lowered']
  executable(
    name,
    objects: objects.extract_objects('reference' / name + '.cpp'),
    dependencies: blockgraph_dep,
    link_language: 'cpp',
  )
endforeach
gpu_benchmarks = executable(
  'gpu_benchmarks',
  'gpu/bench.cpp',
  build_by_default: false,
  cpp_args: '-g1',
  dependencies: [blockgraph_dep, examples_dep],
)
alias_target('gpu_checks', test_programs['gpu'], test_programs['coverage'], gpu_benchmarks)

sights = {'glibc': {}, 'denied': {}}
jemalloc = dependency('jemalloc', required: false)
if jemalloc.found() and 'address' not in get_option('b_sanitize')
  sights += {'jemalloc': {'LD_PRELOAD': jemalloc.get_variable('libdir') / 'libjemalloc.so'}}
endif
foreach name, variables : sights
  test(
    'state_' + name,
    test_programs['state'],
    env: variables + {'BLOCKGRAPH_TEST_SIGHT': name},
    protocol: 'gtest',
    timeout: 600,
  )
endforeach

test(
  'tutorial',
  find_program('docs/tutorial_test.sh'),
  args: [
    executable(
      'tutorial',
      objects: objects.extract_objects(doc_sources['tutorial']),
      dependencies: blockgraph_dep,
      link_language: 'cpp',
    ),
    files('../docs/tutorial.md'),
  ],
  timeout: 600,
)

# Placement depends on how the user's code was compiled, so the same tests run in each such way.
optimised = static_library(
  'optimised_placement',
  'support/checks.cpp',
  'scope/placement/placement_test.cpp',
  'scope/placement/example_placement_test.cpp',
  'scope/placement/generated_placement_test.cpp',
  'lazy/hooks/borders_test.cpp',
  cpp_args: '-g1',
  dependencies: test_deps,
  override_options: ['optimization=3', 'unity=on'],
)
foreach name, strip : {'O3': [], 'no_debug_info': ['-Wl,-S'], 'stripped': ['-s']}
  test(
    'placement_' + name,
    executable('placement_' + name, link_whole: optimised, link_args: strip, dependencies: test_deps),
    args: strip == [] ? [] : ['--gtest_filter=ExamplePlacement.*:GeneratedPlacement.*:GeneratedBorders.*'],
    env: strip == [] ? {} : {'STRIPPED': '1'},
    protocol: 'gtest',
    timeout: 600,
  )
endforeach

if cli11.found()
  test(
    'command',
    find_program('blocks/exported/command_test.sh'),
    args: [command, has_onnx ? 'onnx' : 'no-onnx'],
    timeout: 300,
  )
endif

test(
  'install',
  find_program('install_test.sh'),
  args: [meson.project_source_root(), meson.project_build_root()],
  depends: [library, command],
  timeout: 600,
)

# `./dev bench` builds these, with optimisation, and `./dev lint` checks that they compile.
benchmarks = {}
every_benchmark = []
foreach name : ['bench', 'hooks', 'inference', 'layer_sweep', 'live', 'pictures', 'scale', 'steps', 'training'] + (has_onnx ? ['export'] : [])
  benchmarks += {
    name: executable(
      name == 'bench' ? 'benchmarks' : name + '_benchmarks',
      'bench' / name + '.cpp',
      name == 'bench' ? 'support/browser.cpp' : [],
      build_by_default: false,
      cpp_args: '-g1',
      dependencies: [name == 'export' ? blockgraph_onnx_dep : blockgraph_dep, examples_dep, json, helpers],
    ),
  }
  every_benchmark += benchmarks[name]
endforeach
foreach name : ['bench', 'hooks', 'layer_sweep', 'live', 'pictures']
  benchmark(name, benchmarks[name], timeout: 1200)
endforeach
benchmark('training_sweep', benchmarks['layer_sweep'], args: 'train', timeout: 1200)
alias_target('all_benchmarks', every_benchmark)

# `./dev pretrained` and `./dev bench` run this on files that Python has exported.
if has_onnx
  executable(
    'architectures',
    'reference/architectures.cpp',
    build_by_default: false,
    dependencies: [blockgraph_onnx_dep, json],
  )
endif
