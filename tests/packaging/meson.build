# Only a wheel comes with its Python.
if fs.exists(torch_prefix / '__init__.py') and get_option('b_sanitize') == 'none'
  # Python's torch would load the system's libstdc++, which may be older than the compiler's.
  runtime = run_command(cpp.cmd_array(), '-print-file-name=libstdc++.so', check: true).stdout().strip()
  test(
    'beside_python',
    find_program('env'),
    args: [
      'LD_PRELOAD=' + runtime,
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
