// The source of the class a.b.C is in the record code/a/b.py, and begins like this:
//
//   class C(Module):
//     __parameters__ = ["weight", "bias", ]
//     __buffers__ = []

#include "blockgraph/blocks/weights/script_classes.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "blockgraph/blocks/weights/pickle.h"

namespace blockgraph::detail {

bool ScriptClasses::is_state(std::string_view script_class, std::string_view name) {
  const std::string module(script_class.substr(0, script_class.rfind('.')));
  if (read_modules_.insert(module).second) read_source(module);
  const auto found = state_.find(script_class);
  return found == state_.end() || found->second.contains(name);
}

void ScriptClasses::read_source(const std::string& module) {
  std::string record = fmt::format("code/{}", module);
  std::ranges::replace(record, '.', '/');
  record += ".py";
  const auto extent = zip_.find(record);
  if (!extent || extent->bytes > Pickle::kMaxBytes - read_bytes_) return;
  read_bytes_ += extent->bytes;

  std::istringstream source(zip_.text(record, extent->bytes, "the source of a module"));
  std::string script_class;
  Names names;
  for (std::string line; std::getline(source, line);) {
    constexpr std::string_view kClass = "class ";
    if (line.starts_with(kClass)) {
      script_class = module + '.' + line.substr(kClass.size(), line.find('(') - kClass.size());
      names.clear();
    }
    const bool lists_buffers = line.starts_with("  __buffers__ = [");
    if (!lists_buffers && !line.starts_with("  __parameters__ = [")) continue;
    std::istringstream list(line);
    for (std::string name; std::getline(list, name, '"') && std::getline(list, name, '"');)
      names.insert(name);
    // Old archives list no buffers, so their classes stay unknown.
    if (lists_buffers) state_[script_class] = std::exchange(names, {});
  }
}

}  // namespace blockgraph::detail
