#include "blockgraph/blocks/exported/module_calls.h"

#include <algorithm>
#include <charconv>

#include "blockgraph/blocks/tree.h"
#include "blockgraph/scope/foreign_line.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

constexpr size_t kMaxSlicedPath = 2000;

/// Splits at each `separator` outside brackets, since a path may hold "slice(None, 2, None)".
std::vector<std::string_view> split_outside_brackets(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  size_t begin = 0;
  int depth = 0;
  for (size_t end = 0; const char c : text) {
    depth += static_cast<int>(c == '(' || c == '[') - static_cast<int>(c == ')' || c == ']');
    if (++end; c != separator || depth > 0) continue;
    parts.push_back(text.substr(begin, end - 1 - begin));
    begin = end;
  }
  parts.push_back(text.substr(begin));
  return parts;
}

}  // namespace

ModuleCalls::ModuleCalls() : modules_(1), calls_(1), by_path_{{"", 0}} {}

int ModuleCalls::add_module(std::string_view path) {
  if (const auto known = by_path_.find(path); known != by_path_.end()) return known->second;
  if (std::cmp_greater_equal(std::ranges::count(path, '.'), kMaxDepth))
    fail("its modules are nested more than {} deep.", kMaxDepth);
  if (std::ssize(modules_) >= Tree::kMaxBlocks)
    fail("it has more than {} modules.", with_commas(Tree::kMaxBlocks));
  const size_t dot = path.rfind('.');
  const int parent = dot == path.npos ? 0 : add_module(path.substr(0, dot));
  ++modules_[parent].children;
  modules_.push_back({std::string(path), parent});
  return by_path_[std::string(path)] = static_cast<int>(modules_.size()) - 1;
}

int ModuleCalls::find_module(std::string_view path) {
  if (const auto known = by_path_.find(path); known != by_path_.end()) return known->second;
  // PyTorch 2.11 calls an item of `layers[1:]` "layers.slice(1, None, None).0".
  constexpr std::string_view kSlice = ".slice(";
  const size_t begin = path.find(kSlice), end = path.find(')', begin);
  const auto list = by_path_.find(path.substr(0, begin));
  if (end == path.npos || list == by_path_.end() || path.size() > kMaxSlicedPath) return kNone;
  std::string_view rest = path.substr(end + 1);
  if (rest.empty()) return list->second;
  const auto number_in = [](std::string_view text, int64_t fallback) {
    if (text.starts_with(' ')) text.remove_prefix(1);
    int32_t number = 0;
    const auto read = std::from_chars(text.data(), text.data() + text.size(), number);
    return read.ec == std::errc() ? number : fallback;
  };
  const auto limits =
      split_outside_brackets(path.substr(0, end).substr(begin + kSlice.size()), ',');
  const int64_t length = modules_[list->second].children, step = number_in(limits.back(), 1);
  int64_t start = number_in(limits.front(), step < 0 ? -1 : 0);
  if (start < 0) start = std::max<int64_t>(start + length, 0);
  rest.remove_prefix(rest.starts_with("._modules.") ? rest.find('.', 1) + 1 : 1);
  // The slice of a Sequential keeps its items' names, and that of a ModuleList counts from 0.
  const int64_t item = number_in(rest, kNone);
  const bool is_sequential = modules_[list->second].class_name == "Sequential";
  const auto renumbers = renumbered_slices_.try_emplace(std::string(path.substr(0, end)),
                                                        !is_sequential && item != start);
  if (item == kNone || !renumbers.first->second) return find_module(join_path(list->first, rest));
  return find_module(fmt::format("{}.{}{}", list->first, start + item * step,
                                 rest.substr(std::min(rest.find('.'), rest.size()))));
}

int ModuleCalls::add_stack(const std::string& stack) {
  int call = kNone;
  for (const std::string_view entry : split_outside_brackets(stack, ';')) {
    // The fields are a key for this call, the module's path and its class.
    const std::vector<std::string_view> fields = split_outside_brackets(entry, ',');
    if (fields.size() != 3) continue;
    const int outer = std::max(call, 0);
    // A module outside the tree has no block, so its ops are its caller's.
    const int module = find_module(fields[1]);
    if (module == kNone) continue;
    if (std::string& name = modules_[module].class_name; name.empty())
      name = fields[2].substr(fields[2].rfind('.') + 1);
    call = outer;
    if (module == calls_[outer].module) continue;
    const auto [known, is_new] = by_key_.try_emplace(
        {outer, fmt::format("{},{}", fields[0], module)}, static_cast<int>(calls_.size()));
    if (is_new) calls_.push_back({module, outer, calls_[outer].depth + 1});
    call = known->second;
    if (calls_[call].depth > kMaxDepth) fail("its calls are nested more than {} deep.", kMaxDepth);
  }
  return call;
}

bool is_pytorchs(std::string_view file) {
  const size_t at = file.rfind("torch/");
  if (at == file.npos || (at > 0 && file[at - 1] != '/')) return false;
  return std::ranges::any_of(
      std::array{"torch/nn/", "torch/_", "torch/fx/", "torch/export/", "torch/utils/", "torch/amp/",
                 "torch/autograd/", "torch/functional.py", "torch/overrides.py"},
      [&](const char* start) { return file.substr(at).starts_with(start); });
}

const SourceLocation* users_line_in(std::string_view stack_trace) {
  constexpr std::string_view kBefore = "File \"", kBetween = "\", line ";
  SourceLocation best;
  bool is_users = false;
  while (!stack_trace.empty()) {
    std::string_view row = stack_trace.substr(0, stack_trace.find('\n'));
    stack_trace.remove_prefix(std::min(row.size() + 1, stack_trace.size()));
    if (row.starts_with("  ")) row.remove_prefix(2);
    const size_t end = row.rfind(kBetween);
    if (!row.starts_with(kBefore) || end == row.npos || end < kBefore.size()) continue;
    SourceLocation frame{row.substr(kBefore.size(), end - kBefore.size())};
    std::from_chars(row.data() + end + kBetween.size(), row.data() + row.size(), frame.line);
    if (is_users && is_pytorchs(frame.file)) continue;
    best = frame;
    is_users = !is_pytorchs(frame.file);
  }
  return best.line == 0 ? nullptr : lasting_location(best.file, best.line);
}

}  // namespace blockgraph::detail::inline exported
