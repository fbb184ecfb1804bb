#include "blockgraph/scope/platform/binaries.h"

#include <dlfcn.h>
#include <link.h>

#include <bit>
#include <filesystem>

namespace blockgraph::detail {

std::string binary_at(uintptr_t address) {
  std::pair<uintptr_t, const char*> query{address, ""};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* data) {
        auto& [wanted, name] = *static_cast<decltype(query)*>(data);
        for (int i = 0; i < object->dlpi_phnum; ++i) {
          const auto& segment = object->dlpi_phdr[i];
          if (segment.p_type != PT_LOAD) continue;
          if (wanted - object->dlpi_addr - segment.p_vaddr >= segment.p_memsz) continue;
          name = object->dlpi_name;
          return 1;
        }
        return 0;
      },
      &query);
  return std::filesystem::path(query.second).filename();
}

bool is_language_runtime(std::string_view binary) {
  return binary.starts_with("libstdc++.") || binary.starts_with("libgcc_s.") ||
         binary.starts_with("libc++");
}

std::string exported_name_at(uintptr_t address) {
  Dl_info info{};
  dladdr(std::bit_cast<void*>(address), &info);
  return info.dli_sname != nullptr ? info.dli_sname : "";
}

bool is_static(uintptr_t address) {
  Dl_info object{};
  return dladdr(std::bit_cast<void*>(address), &object) != 0;
}

}  // namespace blockgraph::detail
