#pragma once

#include <map>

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
    /// It has something else, such as a table that has grown, which stays its replica's own.
    kOther
  };

  size_t size() const { return members_.size(); }
  State state_of(size_t member) const;
  /// Returns the tensor that is registered as that member's buffer.
  at::Tensor buffer_of(size_t member) const { return members_[member].block->tensor(); }
  /// Registers the tensor of each member that has been assigned one of its buffer's type.
  void register_assigned() const;

  /// Returns the real tensors of the members in the state kOther, by their buffers' paths.
  std::map<std::string, at::Tensor> others() const;
  /// Gives each buffer that forward has assigned memory of its own. It may share that of an
  /// argument, which a load must not overwrite.
  void prepare_to_load() const;
  /// Throws unless each member in the state kOther has the sizes of the `saved` one.
  void require_same_sizes(const std::map<std::string, at::Tensor>& saved) const;
  /// Gives the members in `others` those tensors, and all the rest their buffers.
  void restore_others(const std::map<std::string, at::Tensor>& others) const;

  /// Registers what has been assigned before a call of the pipeline.
  void begin_call();
  /// Is called after each of the call's forwards.
  void note_forward();
  /// Gives the members the tensors that they had before the call. An assignment that only the first
  /// of several forwards made stays, since it belongs to a setup whose flag has been set.
  void roll_back() const;

 private:
  struct Member {
    const BlockData* block;
    const Word* word;
    WeakTensor original;
    /// What the first forward of the present call has assigned to it.
    std::optional<WeakTensor> after_first = std::nullopt;
  };

  /// Returns the member's tensor, which is undefined if the word is not one.
  static at::Tensor tensor_in(const Member& member);
  /// Assigns to the member, if its word is still a tensor.
  static void assign(const Member& member, const at::Tensor& tensor);

  std::vector<Member> members_;
  int forwards_ = 0;
};

}  // namespace blockgraph::detail
