# The C++ in the manual is compiled, and the tutorial's is also run.
doc_sources = {}
foreach name : ['manual', 'tutorial']
  doc_sources += {
    name: custom_target(
      output: name + '.cpp',
      command: [files('extract.sh'), meson.project_source_root(), name],
      capture: true,
      build_always_stale: true,
    ),
  }
endforeach
