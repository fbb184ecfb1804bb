name: blockgraph-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22.1.0
  - clangxx=22.1.0
  - clang-tools=22.1.0
  - shellcheck=0.11
  - ruff=0.16
  - mypy=2.3
  - typescript=5.9
  - biome=2.4
