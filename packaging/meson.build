# Both descriptions name blockgraph's files relative to themselves, so the prefix can be moved.

install_data('../LICENSE', install_dir: get_option('datadir') / 'licenses/blockgraph')

# A libtorch in the same prefix, as with conda, moves with it.
shares_prefix = fs.is_samepath(torch_prefix, get_option('prefix'))

import('pkgconfig').generate(
  name: 'blockgraph',
  description: 'Block trees, lazy tracing and static graphs for libtorch models',
  variables: {'libtorch': shares_prefix ? '${prefix}' : torch_prefix},
  extra_cflags: ['-std=c++20', torch_abi_flag, '-isystem${libtorch}/include', '-isystem${libtorch}/' + api],
  libraries: [
    '-L${libdir}',
    '-Wl,-rpath,${libdir}',
    '-lblockgraph',
    '-L${libtorch}/lib',
    '-Wl,-L${libtorch}/lib',  # Meson drops the plain form, and does not look into torch_libs.
    '-Wl,-rpath,${libtorch}/lib',
    '-Wl,-rpath-link,' + ':'.join(['${libtorch}/lib'] + helper_folders),
    torch_libs,
    '-pthread',
  ],
)

if has_onnx
  import('pkgconfig').generate(
    name: 'blockgraph-onnx',
    description: 'ONNX export for libtorch models that blockgraph has traced',
    libraries: ['-L${libdir}', '-lblockgraph-onnx'],
    requires: 'blockgraph = ' + meson.project_version(),
  )
endif

cmake = import('cmake')
cmake.configure_package_config_file(
  name: 'blockgraph',
  input: 'cmake/blockgraphConfig.cmake.in',
  configuration: {
    'INCLUDEDIR': get_option('includedir'),
    'LIBRARY': get_option('libdir') / fs.name(library.full_path()),
    'LINK_PATH': ':'.join(['${TORCH_INSTALL_PREFIX}/lib'] + helper_folders),
    'ONNX_LIBRARY': has_onnx ? get_option('libdir') / fs.name(onnx_library.full_path()) : '',
    'ONNX_SONAME': 'libblockgraph-onnx.so.' + soversion,
    'SONAME': 'libblockgraph.so.' + soversion,
    'TORCH_PREFIX': shares_prefix ? '${PACKAGE_PREFIX_DIR}' : torch_prefix,
    'TORCH_RELEASE': torch_release,
    'TORCH_ABI': torch_abi,
  },
)
cmake.write_basic_package_version_file(
  name: 'blockgraph',
  version: meson.project_version(),
  compatibility: 'SameMinorVersion',
)
