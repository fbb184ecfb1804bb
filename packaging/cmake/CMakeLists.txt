# For FetchContent. Has Meson build blockgraph with the project's own compiler and libtorch while
# CMake configures, and defines blockgraph::blockgraph.
cmake_minimum_required(VERSION 3.24)

if(NOT TARGET torch)
  message(FATAL_ERROR "Call find_package(Torch REQUIRED) before adding blockgraph.")
endif()
find_program(BLOCKGRAPH_MESON meson REQUIRED)

set(build "${CMAKE_CURRENT_BINARY_DIR}/meson")
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
string(REPLACE ";" "," search "${CMAKE_PREFIX_PATH}")
execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env "CXX=${CMAKE_CXX_COMPILER}"
    "${BLOCKGRAPH_MESON}" setup --reconfigure "${build}" "${CMAKE_CURRENT_LIST_DIR}/../.."
    "--prefix=${prefix}" "-Dlibtorch=${TORCH_INSTALL_PREFIX}" "-Dcmake_prefix_path=${search}"
  COMMAND_ERROR_IS_FATAL ANY)
execute_process(
  COMMAND "${BLOCKGRAPH_MESON}" install -C "${build}" --only-changed --quiet
  COMMAND_ERROR_IS_FATAL ANY)

find_package(blockgraph REQUIRED GLOBAL PATHS "${prefix}" NO_DEFAULT_PATH)
