# The C++ in the manual is compiled, and not run.
static_library(
  'manual',
  custom_target(
    output: 'manual.cpp',
    command: [files('extract.sh'), meson.project_source_root()],
    capture: true,
    build_always_stale: true,
  ),
  cpp_args: ['-Wno-unused-variable', '-Wno-unused-but-set-variable'],
  dependencies: [blockgraph_dep, examples_dep],
  override_options: ['optimization=0'],
)
