# This is a library of its own, so that a program which exports nothing needs no protobuf.
onnx_library = shared_library(
  'blockgraph-onnx',
  'encode.cpp',
  dependencies: [blockgraph_dep, onnx, protobuf, dependency('fmt', include_type: 'system')],
  gnu_symbol_visibility: 'inlineshidden',
  implicit_include_directories: false,
  install: true,
  install_rpath: ':'.join(['$ORIGIN'] + helper_folders),
  link_args: '-Wl,--version-script=' + exports,
  link_depends: exports,
  override_options: 'cpp_std=c++20',
  soversion: soversion,
  version: meson.project_version(),
)
blockgraph_onnx_dep = declare_dependency(link_with: onnx_library, dependencies: blockgraph_dep)
meson.override_dependency(
  'blockgraph-onnx',
  declare_dependency(link_with: [onnx_library, library], dependencies: [own_headers, torch]),
)
install_headers('onnx.h', subdir: 'blockgraph')
