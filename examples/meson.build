# tests/meson.build compiles these, over the precompiled header that it has anyway.
programs = {}
foreach name, source : example_sources
  programs += {
    name: executable(
      name,
      objects: objects.extract_objects(source),
      dependencies: [name.startswith('export') ? blockgraph_onnx_dep : blockgraph_dep, png],
      link_language: 'cpp',
    ),
  }
endforeach

out = meson.current_build_dir()
test('inspect_example', programs['inspect'], args: out / 'inspect_out')
test('moe_example', programs['moe'], args: out / 'moe_out', timeout: 600)
test('own_pass_example', programs['own_pass'])
# It trains on a text that stays as it is, since a spike in the loss magnifies rounding.
test(
  'train_example',
  programs['train'],
  args: ['--steps', '20', '--compare', files('../LICENSE')],
  timeout: 600,
)
test(
  'train_fast_example',
  programs['train'],
  args: ['--steps', '20', '--fast', '--compare', files('../LICENSE')],
  timeout: 600,
)
test(
  'train_resumed',
  find_program('../tests/resume_example.sh'),
  args: [programs['train'], files('../LICENSE'), programs['moe']],
  is_parallel: false,
  timeout: 600,
)
