#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "blockgraph/scope/placement/outline.h"
#include "blockgraph/scope/scope.h"

namespace blockgraph::detail::inline exported {

/// The modules of an exported program and their calls, as its nodes tell of them. The root and its
/// call have the number 0.
class ModuleCalls {
 public:
  static constexpr size_t kMaxDepth = 256;

  struct Module {
    std::string path;
    int parent = kNone;
    /// It is empty for a module that no node ran in, since only nodes name classes.
    std::string class_name;
    int64_t children = 0;
  };
  struct Call {
    int module = 0;
    int parent = kNone;
    size_t depth = 0;
  };

  ModuleCalls();

  /// Returns the module at `path`, which is added after those above it if it is new.
  int add_module(std::string_view path);
  /// Returns the innermost call in a node's "nn_module_stack", or kNone if that names no module.
  int add_stack(const std::string& stack);

  const std::vector<Module>& modules() const { return modules_; }
  const std::vector<Call>& calls() const { return calls_; }

 private:
  /// Returns the module that a stack names by `path`, or kNone.
  int find_module(std::string_view path);

  std::vector<Module> modules_;
  std::vector<Call> calls_;
  std::map<std::string, int, std::less<>> by_path_;
  /// The calls by the call around them, and by the key that the file gives each call of a module.
  std::map<std::pair<int, std::string>, int> by_key_;
  /// For each slice of a container, whether it numbers its items anew.
  std::map<std::string, bool> renumbered_slices_;
};

/// Whether a file of Python belongs to PyTorch itself.
bool is_pytorchs(std::string_view file);

/// Returns the innermost line outside PyTorch in a node's "stack_trace", or else the innermost one,
/// or null if it has none.
const SourceLocation* users_line_in(std::string_view stack_trace);

}  // namespace blockgraph::detail::inline exported
