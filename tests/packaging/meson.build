# Only a wheel comes with its Python.
if fs.exists(torch_prefix / '__init__.py') and get_option('b_sanitize') == 'none'
  test(
    'beside_python',
    find_program('env'),
    args: [
      'python3',
      files('beside_python.py'),
      shared_module(
        'extension',
        'extension.cpp',
        cpp_args: '-g1',
        dependencies: [blockgraph_dep, examples_dep],
        override_options: ['optimization=0'],
      ),
    ],
    timeout: 900,
  )
endif
