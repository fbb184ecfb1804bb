#include "blockgraph/scope/foreign_line.h"

#include <bit>
#include <map>
#include <mutex>

namespace blockgraph::detail {
namespace {

/// Addresses with this bit belong to the kernel.
constexpr uintptr_t kForeignLineBit = ~(~uintptr_t{0} >> 1);

}  // namespace

const SourceLocation* lasting_location(std::string_view file, uint32_t line) {
  struct Known {
    std::mutex mutex;
    std::map<std::string, std::map<uint32_t, SourceLocation>, std::less<>> files;
  };
  static auto* const known = new Known;  // Graphs point into it until exit.
  const std::scoped_lock lock(known->mutex);
  auto found = known->files.find(file);
  if (found == known->files.end()) found = known->files.try_emplace(std::string(file)).first;
  return &found->second.try_emplace(line, SourceLocation{found->first, line}).first->second;
}

const SourceLocation*& foreign_line() {
  thread_local const SourceLocation* line = nullptr;
  return line;
}

uintptr_t address_of_foreign_line(const SourceLocation* line) {
  return std::bit_cast<uintptr_t>(line) | kForeignLineBit;
}

const SourceLocation* foreign_line_at(uintptr_t address) {
  if ((address & kForeignLineBit) == 0) return nullptr;
  return std::bit_cast<const SourceLocation*>(address & ~kForeignLineBit);
}

}  // namespace blockgraph::detail
