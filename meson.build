project(
  'blockgraph',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'optimization=2', 'debug=false', 'b_ndebug=true'],
)

cpp = meson.get_compiler('cpp')
fs = import('fs')

torch_prefix = get_option('libtorch')
if torch_prefix == ''
  torch_prefix = run_command('printenv', 'CONDA_PREFIX', check: false).stdout().strip()
endif
torch_includes = [torch_prefix / 'include', torch_prefix / 'include/torch/csrc/api/include']
if not fs.is_dir(torch_includes[1])
  error('libtorch was not found. Build with ./dev, or pass -Dlibtorch=FOLDER.')
endif
torch_cflags = ['-isystem' + torch_includes[0], '-isystem' + torch_includes[1]]
torch_libs = [
  '-L' + torch_prefix / 'lib',
  '-Wl,-rpath,' + torch_prefix / 'lib',
  '-Wl,-rpath-link,' + torch_prefix / 'lib',
  '-ltorch_cpu',
  '-lc10',
]
torch = declare_dependency(
  compile_args: torch_cflags,
  link_args: torch_libs,
  dependencies: dependency('threads'),
)

helpers = [
  dependency('fmt', include_type: 'system'),
  dependency('spdlog', include_type: 'system'),
  dependency('range-v3', modules: 'range-v3::range-v3', include_type: 'system'),
  dependency('cpptrace', modules: 'cpptrace::cpptrace', include_type: 'system'),
  dependency('nlohmann_json', include_type: 'system'),
  dependency('libpng', include_type: 'system'),
  dependency('dl'),
]

# A libtorch for CUDA has NCCL's backend, which takes the toolkit's headers to name.
nccl = cpp.find_library(
  'torch_cuda',
  dirs: torch_prefix / 'lib',
  has_headers: ['nccl.h', 'cuda_runtime.h'],
  header_dependencies: torch,
  required: false,
)
if nccl.found()
  helpers += declare_dependency(
    compile_args: '-DUSE_C10D_NCCL',
    dependencies: [nccl, cpp.find_library('c10_cuda', dirs: torch_prefix / 'lib')],
  )
endif

# Aggregates with defaults are filled in part throughout.
add_project_arguments('-Wno-missing-field-initializers', language: 'cpp')

# Headers lie beside their sources, and are included as blockgraph/... through these links, so that
# nothing else gets on an include path.
links = meson.current_build_dir() / 'include/blockgraph'
run_command('mkdir', '-p', links, check: true)
foreach target : ['blocks', 'lazy', 'scope', 'blocks/blockgraph.h']
  run_command('ln', '-sf', meson.current_source_dir() / target, links, check: true)
endforeach
# See lazy/pipeline/gloo_declarations.h.
if not cpp.has_header('gloo/config.h', dependencies: torch)
  foreach name : ['algorithm', 'common/error', 'context', 'rendezvous/store', 'transport/device']
    stub = fs.parent(links) / 'gloo' / name + '.h'
    if not fs.exists(stub)
      run_command('install', '-D', '-m644', '/dev/null', stub, check: true)
    endif
  endforeach
endif
headers = declare_dependency(compile_args: '-I' + fs.parent(links), dependencies: torch)

sources = []
public_headers = []
subdir('scope')
subdir('lazy')
subdir('blocks')

library = shared_library(
  'blockgraph',
  sources,
  cpp_pch: 'lazy/pch/library.h',
  dependencies: [headers, helpers],
  gnu_symbol_visibility: 'inlineshidden',
  implicit_include_directories: false,
  install: true,
  # Even precompiled, libtorch's headers cost each unit more than most sources do.
  override_options: ['unity=on', 'unity_size=8'],
)
blockgraph_dep = declare_dependency(link_with: library, dependencies: headers)

install_headers('blocks/blockgraph.h', subdir: 'blockgraph')
install_headers(public_headers, subdir: 'blockgraph', preserve_path: true)
import('pkgconfig').generate(
  name: 'blockgraph',
  description: 'Block trees, lazy tracing and static graphs for libtorch models',
  extra_cflags: ['-std=c++20', torch_cflags],
  libraries: ['-L${libdir}', '-Wl,-rpath,${libdir}', '-lblockgraph', torch_libs, '-pthread'],
)

subdir('examples')
if get_option('tests')
  subdir('tests')
endif
