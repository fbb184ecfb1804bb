#!/usr/bin/env bash
# usage: command_test.sh COMMAND onnx|no-onnx. Runs the blockgraph command as a user would.
set -euo pipefail
command=$(realpath "$1")
files=$(cd "$(dirname "$0")/files" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# expect STATUS PATTERN ARG...: the command exits with STATUS, and prints a line that matches.
expect() {
  local status=0
  "$command" "${@:3}" >printed 2>&1 || status=$?
  if [[ $status != "$1" ]] || ! grep -qE -- "$2" printed; then
    echo "blockgraph ${*:3} exited with $status, where $1 and /$2/ were expected:"
    cat printed
    exit 1
  fi
}

expect 0 '^blockgraph [0-9]+\.[0-9]+' --version
expect 0 'summary' --help
expect 0 'LayerNorm' summary "$files/language.pt2"
if grep -- -g1 printed; then exit 1; fi
expect 0 '"float32\[3, 7, 16\]"' summary --json --input 3x7 "$files/language.pt2"
expect 0 '"class": "Nested"' summary --json "$files/nested.pt2"
expect 0 'BatchNorm2d' summary "$files/scripted.pt" --input 2x3x6x6
expect 0 'Wrote language.html' draw "$files/language.pt2"
grep -q LayerNorm language.html
expect 0 '"file": "out/timed.svg"' draw "$files/conv_eval.pt2" --time --json -o out/timed.svg
grep -q 'critical path' out/timed.svg
expect 0 '"replicas"' plan "$files/language.pt2" --devices 2 --memory 1GiB --json
expect 0 'optimized .* ms' bench "$files/conv_eval.pt2" --runs 3 --threads 1
if [[ $2 == onnx ]]; then
  expect 0 'ids_1 .*6' onnx "$files/language.pt2" --largest ids_1 6 --largest ids_0 2
  grep -q ids_1 language.onnx
  expect 0 'Wrote traced.onnx' onnx "$files/traced.pt" --input 1..2x1..4:int64
  expect 1 'train mode' onnx "$files/conv_train.pt2"
  cp "$files/conv_eval.pt2" own.pt2
  expect 1 'is the model itself' onnx own.pt2 -o ./own.pt2
  cmp own.pt2 "$files/conv_eval.pt2"
fi

expect 1 'ids.size\(1\) is 13' summary "$files/language.pt2" --input 1x13
expect 1 'Describe each with --input' summary "$files/scripted.pt"
expect 1 'exported_tests.twice' summary "$files/custom.pt2"
expect 1 'not TorchScript' summary "$files/make.py"
expect 2 'describes no input' summary "$files/language.pt2" --input 1x
expect 2 'does not exist' summary absent.pt2
expect 2 'subcommand is required'
expect 2 'not expected: .*sumary' sumary "$files/language.pt2"
