#!/usr/bin/env bash
# Runs the packed GPU checks on the libtorch of this host's python3. Without a GPU they skip.
set -euo pipefail
cd "$(dirname "$0")"
torch=$(python3 -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)')
export LD_LIBRARY_PATH=$PWD/lib:$torch/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# cuBLAS is deterministic only with a fixed workspace.
export CUBLAS_WORKSPACE_CONFIG=:4096:8

status=0
# The limits keep the whole run within 8 minutes, even if something hangs.
timeout 300 ./coverage_tests --gtest_filter='*OnCuda*' >coverage.log 2>&1 &
timeout 300 ./gpu_tests || status=1
wait $! || status=1
cat coverage.log
unset CUBLAS_WORKSPACE_CONFIG
timeout 170 python3 bench.py ./gpu_benchmarks || status=1
exit $status
