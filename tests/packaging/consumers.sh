#!/usr/bin/env bash
# Builds and runs the README's program outside the checkout, in each way that docs/installing.md
# gives. `./dev consumers` runs it. The git URL serves the last commit.
# usage: consumers.sh package|git CHECKOUT
set -euo pipefail
checkout=$2
# shellcheck source=tests/packaging/projects.sh
source "$checkout/tests/packaging/projects.sh"

uses_the_package() {
  [[ $(ldd build/main | awk '/libblockgraph/ {print $3}') -ef $CONDA_PREFIX/lib/libblockgraph.so ]]
}

from_package() {
  blockgraph summary "$checkout/tests/blocks/exported/files/language.pt2" | grep LayerNorm

  project package-cmake
  snippet docs/installing.md cmake >CMakeLists.txt
  add_export_to_cmake
  cmake_works -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$CONDA_PREFIX"
  uses_the_package
  exports build/export

  project package-meson
  meson_works --buildtype release
  uses_the_package
}

from_git() {
  local url=file://$scratch/blockgraph.git
  git init --quiet --bare --initial-branch main blockgraph.git
  git -C blockgraph.git fetch --quiet --update-shallow "$checkout" HEAD:main

  project git-meson
  mkdir subprojects
  snippet docs/installing.md ini | sed "s|<URL>|$url|" >subprojects/blockgraph.wrap
  meson_works --buildtype release

  project git-cmake
  snippet docs/installing.md cmake 2 | sed "s|<URL>|$url|" >fetch.cmake
  snippet docs/installing.md cmake |
    sed -e '/find_package(blockgraph/{r fetch.cmake' -e 'd}' >CMakeLists.txt
  cmake_works -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$CONDA_PREFIX"
}

"from_$1"
