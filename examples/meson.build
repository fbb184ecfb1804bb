# One source each, so a precompiled header would save nothing.
foreach name : ['demo', 'llama', 'pictures', 'pretrained']
  executable(name, name + '.cpp', cpp_args: '-g1', dependencies: blockgraph_dep)
endforeach
png = dependency('libpng', include_type: 'system')
inspect = executable('inspect', 'inspect.cpp', cpp_args: '-g1', dependencies: [blockgraph_dep, png])
moe = executable('moe', 'moe.cpp', cpp_args: '-g1', dependencies: blockgraph_dep)
own_pass = executable('own_pass', 'own_pass.cpp', cpp_args: '-g1', dependencies: blockgraph_dep)
train = executable(
  'train',
  'train.cpp',
  cpp_args: ['-g1', '-DBLOCKGRAPH_DOCS="@0@"'.format(meson.project_source_root() / 'docs')],
  dependencies: blockgraph_dep,
)
examples_dep = declare_dependency(include_directories: '.')
