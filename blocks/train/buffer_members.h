#pragma once

#include "blockgraph/blocks/tree.h"

namespace blockgraph::detail {

/// The members that hold a model's buffers. After `total = total + x`, such a member is no longer
/// the tensor that libtorch has registered, which is the one that replicas share and checkpoints
/// keep. So this registers the new tensor, as assigning to a buffer does in Python.
class BufferMembers {
 public:
  explicit BufferMembers(const Tree& tree);

  enum class State : uint8_t {
    kRegistered,
    /// The member has another tensor of the buffer's type.
    kAssigned,
    /// It has something else, such as a table that has grown, which a new model could not load.
    kOther
  };

  size_t size() const { return members_.size(); }
  State state_of(size_t member) const;
  /// Returns the tensor that is registered as that member's buffer.
  at::Tensor buffer_of(size_t member) const { return members_[member].block->tensor(); }
  /// Registers the tensor of each member that has been assigned one of its buffer's type.
  void register_assigned() const;

 private:
  struct Member {
    const BlockData* block;
    const Word* word;
  };

  /// Returns the member's tensor, which is undefined if the word is not one.
  static at::Tensor tensor_in(const Member& member);

  std::vector<Member> members_;
};

}  // namespace blockgraph::detail
