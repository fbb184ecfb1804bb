sources += files(
  'attribution.cpp',
  'attribution_choice.cpp',
  'attribution_opaque.cpp',
  'call_stack.cpp',
  'candidates.cpp',
  'config.cpp',
  'libtorch_check.cpp',
  'live_placer.cpp',
  'log.cpp',
  'loop_cuts.cpp',
  'placer.cpp',
  'scope.cpp',
  'stack_walk.cpp',
  'text.cpp',
  'throw_site.cpp',
)

public_headers += [
  'scope/api.h',
  'scope/config.h',
  'scope/error.h',
  'scope/log.h',
  'scope/scope.h',
]
