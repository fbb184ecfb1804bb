# Finds libtorch, and defines the dependencies `torch`, `torch_alone` and `nccl`.

api = 'include/torch/csrc/api/include'
remedy = '''
Pass -Dlibtorch=FOLDER (-Dblockgraph:libtorch=FOLDER in a subproject), naming the folder that holds
its include/ and lib/: the unpacked zip, a wheel's site-packages/torch or a conda prefix. Or
activate a conda or Python environment that has it.'''

torch_prefix = get_option('libtorch')
if torch_prefix == ''
  conda = run_command('printenv', 'CONDA_PREFIX', check: false).stdout().strip()
  # A virtual environment may be active on top of a conda one, but not the other way round.
  in_venv = run_command('printenv', 'VIRTUAL_ENV', check: false).returncode() == 0
  if conda != '' and not in_venv and fs.is_dir(conda / api)
    torch_prefix = conda
  else
    # Through env, since Meson would stand in with its own Python.
    where = 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)'
    torch_prefix = run_command('env', 'python3', '-c', where, check: false).stdout().strip()
  endif
  if torch_prefix == ''
    error('libtorch is neither in the active conda environment nor known to python3.' + remedy)
  endif
elif not fs.is_absolute(torch_prefix)
  error('-Dlibtorch must be an absolute path, but is @0@.'.format(torch_prefix))
endif
torch_libdir = torch_prefix / 'lib'
if not fs.is_dir(torch_prefix / api) or not fs.exists(torch_libdir / 'libtorch_cpu.so')
  error('@0@ holds no libtorch.'.format(torch_prefix) + remedy)
endif

torch_includes = ['-isystem' + torch_prefix / 'include', '-isystem' + torch_prefix / api]
torch_version = []
foreach part : ['MAJOR', 'MINOR']
  torch_version += cpp.get_define(
    'TORCH_VERSION_' + part,
    prefix: '#include <torch/version.h>',
    args: torch_includes,
  )
endforeach
torch_release = '.'.join(torch_version)
if torch_release.version_compare('<2.11')
  error('@0@ holds libtorch @1@, but 2.11 or later is needed.'.format(torch_prefix, torch_release) + remedy)
endif

torch_search = ['-L' + torch_libdir, '-Wl,-rpath,' + torch_libdir, '-Wl,-rpath-link,' + torch_libdir]
# libtorch.so loads the kernels of CUDA, where there are any. A wheel's also exports a broken copy of
# std::filesystem, so libstdc++ comes first. One word, since Meson and pkg-config reorder several.
torch_libs = ['-Wl,--push-state,--no-as-needed,-lstdc++,-ltorch,--pop-state', '-ltorch_cpu', '-lc10']

# The name of a function that returns a string tells the two ABIs apart.
torch_abi = ''
foreach abi : ['1', '0']
  if cpp.links(
    '#include <c10/util/Type.h>\nint main() { return c10::demangle("i").empty(); }',
    args: [torch_includes, torch_search, '-lc10', '-D_GLIBCXX_USE_CXX11_ABI=' + abi],
    name: 'libtorch with _GLIBCXX_USE_CXX11_ABI=' + abi,
  )
    torch_abi = abi
    break
  endif
endforeach
if torch_abi == ''
  error(
    'The libtorch in @0@ does not link. Set CXX to a compiler whose libstdc++ is as new as libtorch\'s.'.format(
      torch_prefix,
    ),
  )
endif
torch_abi_flag = '-D_GLIBCXX_USE_CXX11_ABI=' + torch_abi
summary({'version': torch_release, 'folder': torch_prefix, 'C++11 ABI': torch_abi}, section: 'libtorch')

torch_linking = declare_dependency(
  compile_args: torch_abi_flag,
  link_args: [torch_search, torch_libs],
  dependencies: dependency('threads'),
)
torch = declare_dependency(compile_args: torch_includes, dependencies: torch_linking)

# The wheel and the zip put their own fmt among libtorch's headers, where it would hide the one that
# spdlog was built with. This project's sources see libtorch through links to the rest.
alone = meson.current_build_dir() / 'include'
run_command('mkdir', '-p', alone, check: true)
foreach name : ['ATen', 'c10', 'caffe2', 'torch']
  run_command('ln', '-sf', torch_prefix / 'include' / name, alone, check: true)
endforeach
torch_alone = declare_dependency(
  compile_args: ['-isystem' + alone, torch_includes[1], '-idirafter' + torch_prefix / 'include'],
  dependencies: torch_linking,
)

# See lazy/distributed/gloo_declarations.h.
if not cpp.has_header('gloo/config.h', dependencies: torch)
  foreach name : ['algorithm', 'common/error', 'context', 'rendezvous/store', 'transport/device']
    stub = own_include / 'gloo' / name + '.h'
    if not fs.exists(stub)
      run_command('install', '-D', '-m644', '/dev/null', stub, check: true)
    endif
  endforeach
endif

# A libtorch for CUDA has NCCL's backend, which takes the headers of NCCL and the toolkit to name.
nccl = declare_dependency()
wanted = get_option('nccl').require(
  fs.exists(torch_libdir / 'libtorch_cuda.so'),
  error_message: 'this libtorch is not built for CUDA',
)
if wanted.allowed()
  # NVIDIA's wheels lie beside torch's. Those for CUDA 12 have a folder each and later ones share a
  # folder, and an environment may hold both kinds.
  about = torch_prefix / 'version.py'
  if fs.exists(about) and fs.read(about).contains(' = \'12.')
    cuda_folders = []
    foreach wheel : ['cuda_runtime', 'cuda_nvcc', 'cuda_cccl', 'cublas', 'cusparse', 'cusolver']
      cuda_folders += wheel / 'include'
    endforeach
  else
    cuda_folders = ['cu13/include', 'cu13/include/cccl']
  endif
  # The wheel's nccl.h has libtorch's version, and -I puts it before that of any toolkit.
  nvidia = torch_prefix / '../nvidia'
  nccl_flags = ['-DUSE_C10D_NCCL', '-I' + nvidia / 'nccl/include']
  wheel_flags = []
  foreach folder : cuda_folders
    wheel_flags += '-isystem' + nvidia / folder
  endforeach
  # libtorch's header for the backend includes these three as well.
  others = '#include <cublas_v2.h>\n#include <cusolverDn.h>\n#include <cusparse.h>'
  # An installed toolkit may be for another version of CUDA, so it is the second choice.
  cuda_headers = declare_dependency(compile_args: wheel_flags)
  if not cpp.check_header('nccl.h', prefix: others, args: nccl_flags + wheel_flags)
    cuda_headers = dependency('cuda', required: false).partial_dependency(compile_args: true).as_system()
  endif
  if cpp.check_header('nccl.h', prefix: others, args: nccl_flags, dependencies: cuda_headers, required: wanted)
    nccl = declare_dependency(
      compile_args: nccl_flags,
      dependencies: cuda_headers,
      link_args: ['-ltorch_cuda', '-lc10_cuda'],
    )
  endif
endif
