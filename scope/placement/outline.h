#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The plain data from which ops are attributed to blocks.
namespace blockgraph::detail {

inline constexpr int kNone = -1;

/// The modules of a tree in pre-order, one entry for each path.
struct Outline {
  enum class Kind : uint8_t {
    kUser,        ///< The user's class, whose methods may be inlined.
    kCompiled,    ///< Compiled into libtorch, so every call shows on the stack.
    kHeaderLeaf,  ///< libtorch's, with a forward in a header: the batch and instance norms.
    kSequential,
    kContainer,  ///< Has no forward: ModuleList, ModuleDict and the like.
  };

  struct Block {
    std::string name;
    int parent = kNone;
    /// One past the last descendant.
    int end = 0;
    std::vector<int> children;
    /// The module's class and then its bases, as indices into `classes`.
    std::vector<int> classes;
    /// Equal for all the paths of one module.
    int module = 0;
    Kind kind = Kind::kUser;
    /// Whether it or a descendant has a parameter or a buffer.
    bool has_tensors = false;
    /// The children in the order of their calls, where libtorch's source fixes it.
    std::vector<int> call_order;
  };

  std::vector<Block> blocks;
  std::vector<std::string> classes;

  bool contains(int block, int other) const { return block <= other && other < blocks[block].end; }
};

/// One link in the chain from the traced function to an op.
struct Step {
  enum class Kind : uint8_t { kMethod, kGuard, kRegion, kOp };
  /// The class of a method whose name is bare.
  static constexpr int kAnyClass = -2;

  Kind kind = Kind::kOp;
  int class_id = kNone;
  uint64_t function = 0;
  /// Equal for two steps only if one call instruction, or one inlined call, made both.
  uint64_t call = 0;
  /// Like `call`, but equal for all the copies that the compiler made of one source line.
  uint64_t site = 0;
  /// The line in the previous step's function; 0 if unknown.
  uint32_t line = 0;
  /// The text of the user's line that made the call; empty if unknown.
  std::string_view source;
  /// Whether methods of other blocks may be running unseen before this step.
  bool opaque = false;
  /// Whether the user's source has a loop around the call, in the previous step's function or
  /// since.
  bool in_loop = false;
  /// The first line of the statement that has `line`, or 0 without the user's source.
  uint32_t statement = 0;
  /// kGuard: the paths of the module named.
  std::span<const int> blocks;
  /// kRegion: the caller's number for it.
  int region = kNone;
};

struct ObservedOp {
  /// Ends with the one step of kind kOp.
  std::span<const Step> steps;
  /// For each of the model's tensors that the op reads, the blocks that hold it.
  std::vector<std::span<const int>> owners;
  /// Whether it reads a trainable tensor that no block holds.
  bool reads_foreign = false;
  /// Whether it threw, which makes it the last.
  bool failed = false;
  /// The earlier ops whose results it reads; a trace's input i counts as -1 - i.
  std::vector<int> feeds;
};

}  // namespace blockgraph::detail
