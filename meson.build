project(
  'blockgraph',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  license_files: 'LICENSE',
  meson_version: '>=1.3',
  default_options: [
    'cpp_std=c++20',
    'warning_level=3',
    'optimization=2',
    'debug=false',
    'b_ndebug=true',
    'libdir=lib',
    'pkgconfig.relocatable=true',
  ],
)

cpp = meson.get_compiler('cpp')
fs = import('fs')

own_include = meson.current_build_dir() / 'include'
subdir('packaging/libtorch')

# docs/installing.md says how each of these minimums was checked.
helpers = [
  dependency('fmt', version: '>=9.1', include_type: 'system'),
  dependency('spdlog', version: '>=1.10', include_type: 'system'),
  dependency('range-v3', version: '>=0.12', modules: 'range-v3::range-v3', include_type: 'system'),
  dependency('cpptrace', version: '>=0.8.2', modules: 'cpptrace::cpptrace', include_type: 'system'),
  dependency('nlohmann_json', version: '>=3.9.1', include_type: 'system'),
  dependency('libpng', version: '>=1.6', include_type: 'system'),
  dependency('libdeflate', include_type: 'system'),
  dependency('libhwy', version: '>=1.2', include_type: 'system'),
]

onnx = dependency(
  'ONNX',
  version: '>=1.19',  # Its checker has to know opset 24.
  method: 'cmake',
  modules: ['ONNX::onnx', 'ONNX::onnx_proto'],
  include_type: 'system',
  required: get_option('onnx'),
)
protobuf = dependency('protobuf', include_type: 'system', required: get_option('onnx'))
has_onnx = onnx.found() and protobuf.found()

# The installed library finds those that lie outside the system's folders, as in a conda prefix.
helper_folders = []
foreach helper : helpers + (has_onnx ? [protobuf] : [])
  folder = helper.get_variable(pkgconfig: 'libdir', cmake: 'cpptrace_DIR', default_value: '')
  folder = folder.split('/cmake/')[0]
  if folder != '' and not folder.startswith('/usr/lib') and folder not in helper_folders
    helper_folders += folder
  endif
endforeach
helpers += [dependency('dl'), nccl]

# Aggregates with defaults are filled in part throughout.
add_project_arguments('-Wno-missing-field-initializers', language: 'cpp')
if get_option('tests') and cpp.get_id() == 'gcc'
  # GCC then collects its garbage only beyond 2 GiB, which trades memory for time. A build without
  # the tests is a user's, whose number of jobs is not ours to choose.
  add_project_arguments('--param=ggc-min-heapsize=1048576', language: 'cpp')
endif

version = meson.project_version().split('.')
soversion = version[0] + '.' + version[1]
version_header = configure_file(
  input: 'scope/version.h.in',
  output: 'version.h',
  configuration: {
    'MAJOR': version[0],
    'MINOR': version[1],
    'PATCH': version[2],
    'TORCH_MAJOR': torch_version[0],
    'TORCH_MINOR': torch_version[1],
    'CXX11_ABI': torch_abi,
  },
)

# Headers lie beside their sources, and are included as blockgraph/... through these links, so that
# nothing else gets on an include path.
links = own_include / 'blockgraph'
run_command('mkdir', '-p', links, check: true)
foreach target : ['blocks', 'lazy', 'scope', 'blocks/blockgraph.h', 'blocks/onnx/onnx.h']
  run_command('ln', '-sf', meson.current_source_dir() / target, links, check: true)
endforeach
run_command('ln', '-sf', meson.current_build_dir() / 'version.h', links, check: true)
own_headers = declare_dependency(compile_args: '-I' + own_include)
headers = declare_dependency(dependencies: [own_headers, torch_alone])

folders = {}
public_headers = []
subdir('scope')
subdir('lazy')
subdir('blocks')

# Even with a precompiled header, the compiler instantiates libtorch's templates again for each unit,
# which costs more than most sources do. So the sources of a folder are compiled as one unit, and
# each folder on the left below joins the unit of the one on its right. Names in anonymous namespaces
# have to differ within a unit.
joins = {
  'scope/placement': 'scope',
  'scope/platform': 'scope',
  'lazy/dims': 'lazy/graph',
  'lazy/defer': 'lazy/tensor',
  'lazy/members': 'lazy/tensor',
  'lazy/checkpoint': 'lazy/run',
  'lazy/live': 'lazy/run',
  'lazy/program': 'lazy/run',
  'lazy/planning': 'lazy/pipeline',
  'lazy/passes': 'lazy/inference',
  'lazy/draw/activations': 'lazy/draw',
  'blocks/onnx': 'blocks',
  'blocks/plan': 'blocks',
  'blocks/serve': 'blocks',
  'blocks/trace': 'blocks',
}
units = {'lazy/draw': '#include "@0@"\n'.format(page_files)}
foreach folder, names : folders
  unit = joins.get(folder, folder)
  includes = units.get(unit, '')
  foreach name : names
    includes += '#include "@0@"\n'.format(meson.current_source_dir() / folder / name)
  endforeach
  units += {unit: includes}
endforeach
unit_template = files('packaging/unit.cpp.in')[0]
sources = []
foreach unit, includes : units
  sources += configure_file(
    input: unit_template,
    output: 'unit_@0@.cpp'.format(unit.underscorify()),
    configuration: {'INCLUDES': includes},
  )
endforeach

exports = meson.current_source_dir() / 'packaging/exports.map'
library = shared_library(
  'blockgraph',
  sources,
  cpp_pch: 'lazy/pch/library.h',
  dependencies: [helpers, headers],
  gnu_symbol_visibility: 'inlineshidden',
  implicit_include_directories: false,
  install: true,
  install_rpath: ':'.join(helper_folders),
  link_args: [
    '-Wl,--version-script=' + exports,
    '-Wl,-z,nodelete',  # The dispatcher keeps pointers to its kernels.
    '-Wl,-z,lazy',  # Lets libtorch_check.cpp speak before a function is found missing.
  ],
  link_depends: exports,
  override_options: ['cpp_std=c++20', 'unity=off'],
  soversion: soversion,
  version: meson.project_version(),
)
blockgraph_dep = declare_dependency(
  # Clang's -g1 leaves out the class of a method without this.
  compile_args: cpp.get_supported_arguments('-fdebug-info-for-profiling'),
  link_with: library,
  dependencies: headers,
)
meson.override_dependency(
  'blockgraph',
  declare_dependency(link_with: library, dependencies: [own_headers, torch]),
)

if has_onnx
  subdir('blocks/onnx')
endif
subdir('blocks/cli')
alias_target('libraries', library, has_onnx ? onnx_library : [], command)

install_headers('blocks/blockgraph.h', version_header, subdir: 'blockgraph')
install_headers(public_headers, subdir: 'blockgraph', preserve_path: true)
subdir('packaging')

if get_option('tests')
  subdir('tests')
  subdir('examples')
  subdir('tests/packaging')
endif
