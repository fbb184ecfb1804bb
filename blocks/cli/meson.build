# The blockgraph command. `command` is empty if CLI11 is missing.
cli11 = dependency('CLI11', version: '>=2.3', include_type: 'system', required: get_option('cli'))
command = []
if cli11.found()
  command_includes = ''
  foreach name : ['commands.cpp', 'input_specs.cpp', 'main.cpp', 'model.cpp', 'progress.cpp']
    command_includes += '#include "@0@"\n'.format(meson.current_source_dir() / name)
  endforeach
  command = executable(
    'blockgraph',
    configure_file(input: unit_template, output: 'unit.cpp', configuration: {'INCLUDES': command_includes}),
    cpp_args: has_onnx ? '-DBLOCKGRAPH_HAS_ONNX' : [],
    dependencies: [
      has_onnx ? blockgraph_onnx_dep : blockgraph_dep,
      cli11,
      dependency('fmt', include_type: 'system'),
      dependency('nlohmann_json', include_type: 'system'),
    ],
    implicit_include_directories: false,
    install: true,
    install_rpath: ':'.join(['$ORIGIN/..' / get_option('libdir'), torch_libdir] + helper_folders),
    # The work is done in the libraries, and optimising this would triple its time to compile.
    override_options: ['cpp_std=c++20', 'optimization=0'],
  )
endif
