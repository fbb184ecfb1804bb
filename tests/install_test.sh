#!/usr/bin/env bash
# Installs, moves the prefix, and uses it as docs/installing.md says.
# usage: install_test.sh SOURCE BUILD
set -euo pipefail
checkout=$1 build=$2
# shellcheck source=tests/packaging/projects.sh
source "$checkout/tests/packaging/projects.sh"

unset LD_LIBRARY_PATH # Meson points it at the build folder.
meson install -C "$build" --no-rebuild --quiet --destdir "$scratch/stage"
prefix=$scratch/moved
mv "$(realpath "$(dirname "$(find stage -name blockgraph.pc)")/../..")" "$prefix"
[[ $(ls "$prefix/include") == blockgraph ]]
[[ -s $prefix/share/licenses/blockgraph/LICENSE ]]
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig:${PKG_CONFIG_PATH:-}
libtorch=$(pkg-config --variable=libtorch blockgraph)
release=$(sed -n 's/^#define TORCH_VERSION_M.* //p' \
  "$libtorch/include/torch/headeronly/version.h" | paste -sd.)
sanitize=''
if grep -q __asan_init "$prefix/lib/libblockgraph.so"; then sanitize=-fsanitize=address,undefined; fi
read -ra cxx <<<"${CXX:-c++} $sanitize"

echo "== exports"
nm -DC --defined-only --extern-only --format=just-symbols "$prefix/lib/libblockgraph.so" >exports
grep -q '^blockgraph::draw(' exports
if grep -Ev '^((typeinfo|typeinfo name|vtable) for )?blockgraph::' exports; then exit 1; fi
sed -E 's/^.* for //; s/^blockgraph::(detail::)?//; s/[^[:alnum:]_].*//' exports | sort -u |
  while read -r name; do
    grep -rqw "$name" "$prefix/include" || { echo "No installed header has $name." && exit 1; }
  done

if [[ -f $build/blocks/cli/blockgraph ]]; then
  echo "== the command"
  "$prefix/bin/blockgraph" summary "$checkout/tests/blocks/exported/files/language.pt2" | grep LayerNorm
fi

project pkg-config
read -ra flags < <(pkg-config --cflags --libs blockgraph)
"${cxx[@]}" -g1 main.cpp "${flags[@]}" -o main
works ./main

has_onnx=''
if [[ -f $prefix/lib/pkgconfig/blockgraph-onnx.pc ]]; then
  has_onnx=yes
  echo "== ONNX export"
  if ldd "$prefix/lib/libblockgraph.so" | grep libonnx; then exit 1; fi
  read -ra onnx_flags < <(pkg-config --cflags --libs blockgraph-onnx)
  "${cxx[@]}" "$checkout/tests/packaging/export.cpp" "${onnx_flags[@]}" -o export
  exports ./export
fi

project meson
meson_works ${sanitize:+'-Db_sanitize=address,undefined'}
cd ../pkg-config

echo "== another libtorch"
mismatch="blockgraph was built with libtorch $release, but"
mkdir -p other/torch
printf '#define TORCH_VERSION%s\n' '_MAJOR 2' '_MINOR 99' ' "2.99.0"' >other/torch/version.h
refuses "$mismatch this file includes libtorch 2.99.0" \
  "${cxx[@]}" -Iother "${flags[@]}" -fsyntax-only -x c++ - <<<'#include <blockgraph/version.h>'
"${CXX:-c++}" -shared -fPIC -o other/libtorch.so -x c++ - \
  <<<'extern "C" unsigned long aoti_torch_abi_version() { return 0x0263UL << 48; }'
refuses "$mismatch this process has loaded libtorch 2.99" \
  env ASAN_OPTIONS=verify_asan_link_order=0 LD_PRELOAD="$PWD/other/libtorch.so" ./main

echo "== no libtorch"
refuses "$scratch holds no libtorch. Pass -Dlibtorch=FOLDER" \
  meson setup "$scratch/none" "$checkout" -Dlibtorch="$scratch"

project cmake
snippet docs/installing.md cmake >CMakeLists.txt
mkdir other
echo 'add_library(torch INTERFACE IMPORTED)' >other/TorchConfig.cmake
echo 'set(PACKAGE_VERSION 2.99.0)' >other/TorchConfigVersion.cmake
refuses "$mismatch this project uses 2.99.0" \
  cmake -S . -B refused -G Ninja -DCMAKE_PREFIX_PATH="$prefix" -DTorch_DIR="$PWD/other"
if [[ -e $libtorch/lib/libtorch_cuda.so ]]; then
  if ! type -P nvcc; then
    echo "The rest is skipped: the CMake package of a libtorch for CUDA needs the CUDA toolkit."
    exit 77
  fi
  export CXX=${GXX:-g++} # That package hands the compiler to nvcc, which refuses a recent Clang.
fi
if [[ $has_onnx ]]; then add_export_to_cmake; fi
cmake_works -DCMAKE_PREFIX_PATH="$prefix;$libtorch" -DCMAKE_CXX_FLAGS="$sanitize"
if [[ $has_onnx ]]; then exports build/export; fi
