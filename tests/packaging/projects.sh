# shellcheck shell=bash
# Lays out the projects of docs/installing.md around the README's program, in a scratch folder.
# Source it with $checkout set.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit

# snippet PAGE LANGUAGE [N]: the Nth block of code in that language.
snippet() {
  awk -v fence="\`\`\`$2" -v wanted="${3:-1}" \
    'on && /^```$/ {exit} on; $0 == fence && ++seen == wanted {on = 1} END {exit !on}' \
    "${checkout:?}/$1"
}

# project NAME: enters a new folder with the program in it.
project() {
  echo "== $1"
  mkdir "$scratch/$1"
  cd "$scratch/$1" || exit
  snippet README.md cpp >main.cpp
}

# works PROGRAM: it prints the summary and draws its picture.
works() {
  "$1" | grep 'Multiply-adds'
  [[ $(find . -maxdepth 1 -name "model.*" -size +0) ]]
}

# exports PROGRAM: it writes an ONNX file.
exports() {
  "$1"
  [[ -s model.onnx ]]
}

# add_export_to_cmake: adds export.cpp to the CMake project in this folder.
add_export_to_cmake() {
  cp "$checkout/tests/packaging/export.cpp" .
  printf '%s\n' 'find_package(blockgraph 0.1 REQUIRED COMPONENTS onnx)' \
    'add_executable(export export.cpp)' \
    'target_link_libraries(export PRIVATE blockgraph::onnx)' >>CMakeLists.txt
}

# cmake_works [OPTION...]: builds and runs the project in this folder.
cmake_works() {
  cmake -S . -B build -G Ninja --log-level=ERROR "$@"
  cmake --build build
  works build/main
}

# meson_works [OPTION...]: the same for the Meson project.
meson_works() {
  snippet docs/installing.md meson >meson.build
  meson setup build "$@"
  meson compile -C build -j "$(nproc)"
  works build/main
}

# refuses TEXT COMMAND...: the command fails and says TEXT, however it wraps its lines.
refuses() {
  local said
  if ! said=$("${@:2}" 2>&1) && [[ $(tr -s ' \n' ' ' <<<"$said") == *"$1"* ]]; then return; fi
  printf 'Expected %s to fail with "%s". It said:\n%s\n' "${*:2}" "$1" "$said" >&2
  return 1
}
