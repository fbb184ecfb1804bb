#!/usr/bin/env bash
# usage: pack.sh BUILD ARCHIVE. Packs the GPU checks with every library that they need, apart from
# the torch wheel's and the C library. `./dev gpu-checks` runs it.
set -euo pipefail
build=$1 archive=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
pack=$scratch/gpu-checks
mkdir -p "$pack/lib" "$(dirname "$archive")"

programs=("$build/tests/gpu_tests" "$build/tests/coverage_tests" "$build/tests/gpu_benchmarks")
cp "${programs[@]}" "$(dirname "$0")"/{run.sh,bench.py,../bench/peer_models.py} "$pack"
ldd "${programs[@]}" | awk '$2 == "=>" { print $3 }' | sort -u | while read -r library; do
  case $(realpath "$library") in
    "$(realpath "$CONDA_PREFIX")"/* | "$(realpath "$build")"/*)
      strip --strip-debug -o "$pack/lib/$(basename "$library")" "$library"
      ;;
  esac
done
tar -C "$scratch" -czf "$archive" gpu-checks
echo "Packed $archive ($(du -h "$archive" | cut -f1)). On the host: tar -xf $(basename "$archive") && gpu-checks/run.sh"
