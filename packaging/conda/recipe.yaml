# `./dev package` builds this, and sets BLOCKGRAPH_VERSION from meson.build.
package:
  name: blockgraph
  version: ${{ env.get("BLOCKGRAPH_VERSION") }}

source:
  path: ../..

build:
  script:
    - meson setup build --prefix "$PREFIX" -Dlibtorch="$PREFIX" -Dcmake_prefix_path="$PREFIX" -Donnx=enabled -Dcli=enabled
    - meson compile -C build -j "$CPU_COUNT"
    - meson install -C build --no-rebuild

requirements:
  build:
    - gxx_linux-64 15.3.*
    - meson 1.12.*
    - ninja 1.13.*
    - cmake 4.*
    - pkg-config 0.29.*
  host:
    - libtorch 2.14.* cpu*
    - fmt 12.1.*
    - spdlog 1.17.*
    - range-v3 0.12.*
    - cpptrace 1.0.4.*
    - nlohmann_json 3.12.*
    - libpng 1.6.*
    - libhwy 1.4.*
    - zlib 1.3.*
    - libdeflate 1.25.*
    - cli11 2.7.*
    - libonnx 1.22.*
    - libprotobuf
    - libabseil
  run:
    - graphviz
  run_exports:
    - ${{ pin_subpackage("blockgraph", upper_bound="x.x") }}

about:
  summary: Block trees, lazy tracing and static graphs for libtorch models
  license: Apache-2.0
  license_file: LICENSE
