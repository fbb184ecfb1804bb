#!/usr/bin/env bash
# Installs into a scratch folder, and builds and runs the README's program with pkg-config's flags.
# usage: install_test.sh SOURCE BUILD
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

meson install -C "$2" --no-rebuild --quiet --destdir "$scratch/stage"
manifest=$(find stage -name blockgraph.pc)
prefix=$(realpath "$(dirname "$manifest")/../..")
[[ $(ls "$prefix/include") == blockgraph ]]

awk '/^```cpp$/ {on = 1; next} on && /^```$/ {exit} on' "$1/README.md" >main.cpp
read -ra flags < <(pkg-config --define-variable=prefix="$prefix" --cflags --libs "$manifest")
"${CXX:-c++}" -g1 main.cpp "${flags[@]}" -o main
./main | grep 'Multiply-adds'
[[ -s model.svg ]]
