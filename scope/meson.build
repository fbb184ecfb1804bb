folders += {
  'scope': [
    'config.cpp',
    'foreign_line.cpp',
    'log.cpp',
    'scope.cpp',
    'text.cpp',
  ],
  'scope/platform': [
    'binaries.cpp',
    'classes.cpp',
    'containers.cpp',
    'files.cpp',
    'heap.cpp',
    'libtorch_check.cpp',
    'process.cpp',
    'stack_walk.cpp',
    'throw_site.cpp',
  ],
  'scope/placement': [
    'attribution.cpp',
    'attribution_choice.cpp',
    'attribution_opaque.cpp',
    'call_stack.cpp',
    'candidates.cpp',
    'live_placer.cpp',
    'loop_cuts.cpp',
    'open_stretches.cpp',
    'placer.cpp',
    'tensorless_calls.cpp',
  ],
}

public_headers += [
  'scope/api.h',
  'scope/config.h',
  'scope/error.h',
  'scope/log.h',
  'scope/scope.h',
]
