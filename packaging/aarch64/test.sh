#!/usr/bin/env bash
# usage: test.sh BUILD TOOLS LIBRARIES. Builds lazy/kernels and scope/platform with their tests for
# 64-bit Arm, and runs those in QEMU. `./dev aarch64` runs it, with the prefixes of environment.yml
# and libraries.yml.
set -euo pipefail
build=$1 tools=$2 libraries=$3
root=$(cd "$(dirname "$0")/../.." && pwd)
compiler=$tools/bin/aarch64-conda-linux-gnu-g++
wheels=$libraries/wheels torch=$libraries/wheels/torch

gtest=${GOOGLETEST:-/usr/src/googletest}/googletest
if [[ ! -f $gtest/src/gtest-all.cc ]]; then
  echo "dev: this needs GoogleTest's sources. Install the Debian or Ubuntu package googletest, or" >&2
  echo "  set GOOGLETEST to a checkout." >&2
  exit 1
fi

if ! cmp -s "$root/packaging/aarch64/wheels.txt" "$wheels/wheels.txt"; then
  rm -rf "$wheels"
  "$tools/bin/pip" install --quiet --no-cache-dir --no-compile --no-deps --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_25_aarch64 --platform manylinux2014_aarch64 \
    --python-version 3.13 --target "$wheels" --requirement "$root/packaging/aarch64/wheels.txt"
  cp "$root/packaging/aarch64/wheels.txt" "$wheels"
fi

out=$build/aarch64/tests
mkdir -p "$out"
cd "$out"
printf '#include "%s"\n' "$root"/lazy/kernels/*.cpp >kernels.cpp
printf '#include "%s"\n' "$root"/scope/{platform/*,foreign_line}.cpp >platform.cpp
printf '#include "%s"\n' "$root"/tests/{lazy/kernels/{steps,products,windows},scope/platform/platform}_test.cpp >tests.cpp
printf '#include <src/%s.cc>\n' gtest-all gtest_main >gtest.cpp

# The wheel has a copy of fmt among its headers, so it is searched last.
flags=(-std=c++20 -Wall -Wextra -Werror -Wno-missing-field-initializers -Wno-psabi -DNDEBUG -fPIC
  -I"$build/include" -I"$root/tests" -isystem "$libraries/include" -isystem "$gtest" -isystem "$gtest/include"
  -isystem "$torch/include/torch/csrc/api/include" -idirafter "$torch/include")
printf '%s\n' '-O2 kernels.cpp' '-O2 platform.cpp' '-O1 tests.cpp' '-O0 gtest.cpp' |
  xargs -L 1 -P "$(nproc)" "$compiler" "${flags[@]}" -c

path=$libraries/lib:$torch/lib:$wheels/nvidia/cu13/lib
"$compiler" kernels.o platform.o tests.o gtest.o -o tests -pthread -L"$libraries/lib" -L"$torch/lib" \
  -Wl,-rpath,"$path" -Wl,--allow-shlib-undefined -lstdc++ -ltorch_cpu -lc10 -lhwy -lfmt -ldl
"$tools/bin/qemu-execve-aarch64" -cpu neoverse-n1 -L "$("$compiler" -print-sysroot)" ./tests
