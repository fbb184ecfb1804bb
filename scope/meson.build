folders += {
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
    'words.cpp',
  ],
  'scope/placement': [
    'attribution.cpp',
    'attribution_choice.cpp',
    'attribution_opaque.cpp',
    'candidates.cpp',
    'loop_cuts.cpp',
    'open_stretches.cpp',
    'tensorless_calls.cpp',
  ],
  'scope': [
    'call_stack.cpp',
    'config.cpp',
    'live_placer.cpp',
    'log.cpp',
    'placer.cpp',
    'scope.cpp',
    'text.cpp',
  ],
}

public_headers += [
  'scope/api.h',
  'scope/config.h',
  'scope/error.h',
  'scope/log.h',
  'scope/scope.h',
]
