name: blockgraph
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - gxx_linux-64=15.3
  - meson=1.12
  - ninja=1.13
  - cmake=4
  - pkg-config=0.29
  - ccache=4.14
  - fmt=12.1
  - spdlog=1.17
  - range-v3=0.12
  - cpptrace=1.0.4
  - nlohmann_json=3.12
  - libpng=1.6
  - libhwy=1.4
  - zlib=1.3
  - libdeflate=1.25
  - cli11=2.7
  - gtest=1.18
  - jemalloc=5.3
  - graphviz=14.1
  - libonnx=1.22
  - onnxruntime-cpp=1.24.2=*cpu
