# `./dev --wheel VERSION` fills in the version.
name: blockgraph-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - pip:
      - torch==VERSION
      - numpy
