#!/usr/bin/env bash
# usage: compile.sh BUILD COMPILER JOBS. Compiles the library's units with a cross compiler. The headers
# of libtorch and the other libraries are those of the active environment. `./dev aarch64 all` runs it.
set -euo pipefail
build=$1 compiler=$2 jobs=$3
out=$build/aarch64
mkdir -p "$out"

flags=(-std=c++20 -Wall -Wextra -Werror -Wno-missing-field-initializers -Wno-psabi -DNDEBUG -fPIC
  -DSPDLOG_FMT_EXTERNAL -DSPDLOG_COMPILED_LIB -I"$build/include" -idirafter "$CONDA_PREFIX/include"
  -isystem "$CONDA_PREFIX/include/torch/csrc/api/include")
cp "$(dirname "$0")/../../lazy/pch/library.h" "$out"
"$compiler" "${flags[@]}" -x c++-header "$out/library.h" -o "$out/library.h.gch"
cd "$out"
printf '%s\0' "$build"/unit_*.cpp | xargs -0 -n 1 -P "$jobs" "$compiler" "${flags[@]}" -include library.h -c
rm library.h.gch
echo "Compiled $(find . -maxdepth 1 -name '*.o' | wc -l) units for $("$compiler" -dumpmachine)."
