#include "blockgraph/scope/placement/call_stack.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <array>
#include <cpptrace/basic.hpp>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/scope/foreign_line.h"
#include "blockgraph/scope/platform/binaries.h"

namespace blockgraph::detail {
namespace {

struct Symbols {
  std::mutex mutex;
  std::unordered_map<uintptr_t, std::vector<Frame>> frames;
  std::unordered_set<std::string> files;
  std::unordered_map<std::string_view, std::vector<std::string>> lines;
};

Symbols& symbols() {
  static auto* const instance = new Symbols;  // Source locations point into it until exit.
  return *instance;
}

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

Frame named_frame(std::string_view symbol) {
  Frame frame;
  frame.bare = !symbol.empty() && symbol.find('(') == std::string_view::npos;
  const std::string name = plain_name(symbol);
  const size_t cut = name.rfind("::");
  frame.function = cut == std::string::npos ? name : name.substr(cut + 2);
  if (cut != std::string::npos) frame.class_name = name.substr(0, cut);
  frame.library =
      starts_with_any(name, {"at::", "c10::", "torch::", "std::", "__gnu_cxx::", "blockgraph::"});
  return frame;
}

bool is_library_header(std::string_view file) {
  constexpr std::array kFolders{"/ATen/",          "/c10/",         "/torch/csrc/",
                                "/include/torch/", "/include/c++/", "include/blockgraph/"};
  return std::ranges::any_of(kFolders, [&](auto folder) { return file.find(folder) != file.npos; });
}

std::vector<Frame> resolve(uintptr_t address) {
  if (foreign_line_at(address) != nullptr) return {Frame{.library = true}};
  const std::string object = binary_at(address);
  if (is_language_runtime(object) || starts_with_any(object, {"libblockgraph.", "libcpptrace."})) {
    return {Frame{.library = true}};
  }
  if (starts_with_any(object, {"libtorch.", "libtorch_", "libc10"})) {
    // Exported names are enough here, and libtorch's symbol table takes long to read.
    const std::string symbol = exported_name_at(address);
    Frame frame = named_frame(symbol.empty() ? symbol : c10::demangle(symbol.c_str()));
    frame.library = true;
    frame.bare = false;
    return {frame};
  }
  std::vector<Frame> frames;
  for (const auto& found : cpptrace::raw_trace{{address}}.resolve()) {
    Frame frame = named_frame(found.symbol);
    frame.opaque = found.line.value_or(0) == 0;
    if (!frame.opaque) {
      frame.location = {*symbols().files.insert(found.filename).first, found.line.value()};
      frame.library |= is_library_header(found.filename);
    }
    frames.push_back(std::move(frame));
  }
  if (frames.empty()) frames.push_back({.opaque = true});
  std::ranges::reverse(frames);
  return frames;
}

}  // namespace

const std::vector<Frame>& frames_at(uintptr_t address) {
  // Each op asks about some thirty addresses, mostly the same ones. This spares it the lock.
  thread_local std::array<std::pair<uintptr_t, const std::vector<Frame>*>, 509> recent{};
  auto& [key, frames] = recent[address % recent.size()];
  if (frames != nullptr && key == address) return *frames;
  const std::scoped_lock lock(symbols().mutex);
  auto found = symbols().frames.find(address);
  if (found == symbols().frames.end()) {
    found = symbols().frames.emplace(address, resolve(address)).first;
  }
  key = address;
  frames = &found->second;
  return *frames;
}

bool enters_dispatcher(const Frame& frame) { return frame.class_name.starts_with("at::_ops::"); }

bool runs_in(const CallStack& stack, std::string_view class_name, std::string_view function) {
  for (const uintptr_t address : stack) {
    for (const Frame& frame : frames_at(address)) {
      const bool named = class_name.ends_with("::") ? frame.class_name.starts_with(class_name)
                                                    : frame.class_name == class_name;
      if (named && frame.function == function) return true;
      if (enters_dispatcher(frame)) return false;
    }
  }
  return false;
}

std::string_view source_line(const SourceLocation& location) {
  if (location.line == 0) return {};
  const std::scoped_lock lock(symbols().mutex);
  const auto [file, is_new] = symbols().lines.try_emplace(location.file);
  if (is_new) {
    std::ifstream stream{std::string(location.file)};
    for (std::string line; std::getline(stream, line);) file->second.push_back(line);
  }
  if (location.line > file->second.size()) return {};
  return file->second[location.line - 1];
}

std::string plain_name(std::string_view name) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  std::string plain;
  int depth = 0;
  for (size_t i = 0; i < name.size(); ++i) {
    const std::string_view rest = name.substr(i);
    if (depth == 0 && rest.starts_with(kAnonymous)) {
      i += kAnonymous.size() - 1;
    } else if (depth == 0 && plain.ends_with("operator") && !rest.starts_with('_')) {
      break;  // Its symbol could be taken for a bracket.
    } else if (rest[0] == '<' || rest[0] == '(' || rest[0] == '[') {
      ++depth;
    } else if (rest[0] == '>' || rest[0] == ')' || rest[0] == ']') {
      --depth;
    } else if (depth == 0 && rest.starts_with(" const") && name[i - 1] == ')') {
      i += std::string_view("const").size();
    } else if (depth == 0 && rest[0] == ' ') {
      if (!starts_with_any(rest, {" [", " &"})) plain.clear();  // That was a return type.
    } else if (depth == 0 && rest[0] != '&') {
      plain += rest[0];
    }
  }
  return plain;
}

}  // namespace blockgraph::detail
