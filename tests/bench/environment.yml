# The Python peers that peers.py measures, on the same libtorch as the library.
name: blockgraph-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
