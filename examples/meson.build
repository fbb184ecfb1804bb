# One source each, so a precompiled header would save nothing.
foreach name : ['demo', 'llama', 'pretrained']
  executable(name, name + '.cpp', cpp_args: '-g1', dependencies: blockgraph_dep)
endforeach
examples_dep = declare_dependency(include_directories: '.')
