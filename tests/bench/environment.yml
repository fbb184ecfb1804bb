# The Python peers that the benchmarks measure, on the same libtorch as the library.
name: blockgraph-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - llama.cpp=9222=cpu_mkl*
  - pip
  - pip:
      - onnxruntime==1.30.0
      - onnx==1.23.1
      - onnxscript==0.7.2
      - gguf==0.19.0
