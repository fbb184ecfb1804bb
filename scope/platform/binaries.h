#pragma once

#include <cstdint>
#include <string>

// What the dynamic linker knows. An ELF system is needed.
namespace blockgraph::detail {

/// The file name of the shared library that holds `address`. It is empty for the program itself.
std::string binary_at(uintptr_t address);
/// Whether the library with this file name is the compiler's own support for C++.
bool is_language_runtime(std::string_view binary);
/// The mangled name of the exported function that holds `address`, or an empty string.
std::string exported_name_at(uintptr_t address);
/// Whether `address` is in the program or one of its libraries, as a vtable is.
bool is_static(uintptr_t address);

}  // namespace blockgraph::detail
