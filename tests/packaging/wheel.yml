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
      # NCCL's backend needs these two of CUDA's header packages, which torch does not bring.
      - nvidia-cuda-crt==13.0.88
      - nvidia-cuda-cccl==13.0.85
