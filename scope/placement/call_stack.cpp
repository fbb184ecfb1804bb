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

/// Returns the lines of a file, or none if it cannot be read. The caller holds the mutex.
const std::vector<std::string>& lines_of(std::string_view path) {
  const auto [file, is_new] = symbols().lines.try_emplace(path);
  if (is_new) {
    std::ifstream stream{std::string(path)};
    for (std::string line; std::getline(stream, line);) file->second.push_back(line);
  }
  return file->second;
}

/// Whether a line has a loop, or is indented below one.
bool is_in_loop(const SourceLocation& location) {
  const std::vector<std::string>& lines = lines_of(location.file);
  size_t least = std::string::npos;
  for (size_t n = location.line; n > 0 && n <= lines.size() && least > 0; --n) {
    const std::string_view line = std::string_view(lines[n - 1]).substr(0, lines[n - 1].find("//"));
    const size_t indent = line.find_first_not_of(" \t\r");
    if (indent >= least || line[indent] == '#' || line[indent] == '{') continue;
    least = indent;
    for (const std::string_view word :
         {"for (", "for(", "while (", "while(", "do {", "for_each("}) {
      const size_t at = line.find(word);
      if (at != line.npos && (at == 0 || line[at - 1] != '_')) return true;
    }
  }
  return false;
}

/// Returns the first line of the statement that a line belongs to, or 0 if the file is missing.
uint32_t statement_of(const SourceLocation& location) {
  const std::vector<std::string>& lines = lines_of(location.file);
  uint32_t first = location.line <= lines.size() ? location.line : 0;
  for (; first > 1; --first) {
    const std::string_view above =
        std::string_view(lines[first - 2]).substr(0, lines[first - 2].find("//"));
    const size_t last = above.find_last_not_of(" \t\r");
    if (last == above.npos) continue;
    // A brace after a parenthesis or a word opens a block, and any other one a list.
    const bool opens_block =
        above[last] == '{' && last > 0 && (above[last - 1] == ' ' || above[last - 1] == ')');
    if (above[last] == ';' || above[last] == '}' || opens_block) break;
  }
  return first;
}

/// Whether a source file has been saved since the code at `address` was linked. Its lines may then
/// have moved.
bool is_newer_than_code(const std::filesystem::path& source, uintptr_t address) {
  const std::string binary =
      cpptrace::raw_trace{{address}}.resolve_object_trace().frames.at(0).object_path;
  std::error_code ignored;
  return last_write_time(source, ignored) > std::filesystem::last_write_time(binary, ignored);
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
      if (!frame.library && !is_newer_than_code(found.filename, address)) {
        frame.in_loop = is_in_loop(frame.location);
        frame.statement = statement_of(frame.location);
      }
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
  const std::vector<std::string>& lines = lines_of(location.file);
  return location.line <= lines.size() ? lines[location.line - 1] : std::string_view();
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
