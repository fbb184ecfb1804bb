#pragma once

#include <torch/nn/module.h>

#include <unordered_set>

#include "blockgraph/scope/platform/containers.h"

// C++ has no reflection, so a lazy run watches a module's members as the words of its object, in
// order to undo what forward does to them. docs/architecture.md has the reasoning.
namespace blockgraph::detail {

/// Returns the words of the module's object before and after its `Module` base, or nothing if its
/// extent cannot be found.
std::vector<std::span<Word>> own_words(const std::shared_ptr<torch::nn::Module>& module);
/// Returns the tensor that `word` points at, if it is the address of a live TensorImpl.
std::optional<at::Tensor> tensor_at(Word word);
inline Word word_of(const at::Tensor& tensor) { return first_word(&tensor); }

/// What forward has done to the members. An `owner` is a module's index in the outline.
struct MemberChanges {
  struct Write {
    at::Tensor* slot = nullptr;
    int owner = 0;
    at::Tensor before, after;
    /// If the slot is in an optional that was empty, this is the word that lay there.
    std::optional<Word> stale;
    /// If the slot is an item of a vector, these are that vector and the position there.
    std::vector<at::Tensor>* list = nullptr;
    size_t position = 0;
  };
  struct ListWrite {
    std::vector<at::Tensor>* slot = nullptr;
    int owner = 0;
    std::vector<at::Tensor> before, after;
    bool had_memory = false;
  };
  struct PlainWrite {
    Word* slot = nullptr;
    int owner = 0;
    Word before = 0, after = 0;
  };

  void undo() const;

  std::vector<Write> writes;
  std::vector<ListWrite> lists;
  std::vector<PlainWrite> plain;
  /// The owner of a change that cannot be undone. No plain one is listed then, since it may be a
  /// part of that.
  std::optional<int> irreversible;
};

/// The members of some modules at one moment.
class Members {
 public:
  /// Each module comes with its index in the outline.
  using Modules = std::vector<std::pair<std::shared_ptr<torch::nn::Module>, int>>;
  struct Recording {
    /// Gives the lazy tensor at an address, if there is one.
    c10::function_ref<at::Tensor(const void*)> made_at;
    /// Gives the number of references that the recording holds to a tensor from outside.
    c10::function_ref<int(const at::Tensor&)> references_to;
  };

  /// Unless it `follows` words into the heap, it finds only the `known` tensors, and any change
  /// counts as irreversible.
  Members(const Modules& modules, std::vector<at::Tensor> known, bool follows);

  /// Calls `visit(tensor, owner)` for each Tensor member.
  void for_each_member(c10::function_ref<void(const at::Tensor&, int)> visit) const;
  MemberChanges find_changes(const Recording& recording) const;
  /// Returns the present words of each region, and none for one that is gone.
  std::vector<std::vector<Word>> read_all() const;
  /// Returns the owner of a member that held one of these `tensors` and no longer does.
  std::optional<int> find_loss(const std::unordered_set<Word>& tensors) const;

 private:
  class Comparison;
  enum class Kind : uint8_t {
    kBase,     ///< A `Module` base, or an entry of its registries.
    kMembers,  ///< The rest of a module, or the items of a vector in that.
    kBehind,   ///< A block that a member leads to. It may be freed, so the kernel reads it.
  };
  struct Region {
    std::span<Word> words;
    int owner = 0;
    Kind kind = Kind::kBase;
    /// Whether to look behind its words, which libtorch's own layers give no reason for.
    bool is_users = false;
    /// The region lasts while these words of the region `parent` stay the same.
    std::span<Word> container;
    size_t parent = 0;
    /// For the object of a shared_ptr, this is its control block.
    Word control = 0;
    std::vector<Word> before;
  };
  struct Pinned {
    at::Tensor tensor;
    int references = 0;
  };

  void add(const Region& region);
  void add_module(const std::shared_ptr<torch::nn::Module>& module, int owner);
  void add_block(const Region& from, Word address, size_t bytes, Word control = 0);
  bool add_shared(const Region& from, Words words);
  bool add_vector(size_t from, size_t i);
  void search(size_t from);
  bool pin(Word word);

  bool follows_ = false;
  std::deque<Region> regions_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  /// These are the addresses of the modules and blocks that have regions.
  std::unordered_set<Word> seen_;
  /// The tensors are held, so that one which forward drops can be put back.
  std::unordered_map<Word, Pinned> pinned_;
  /// This is what the other pointers among the members pointed at.
  std::unordered_map<Word, Head> heads_;
  /// These are the regions of the vectors' items, by each vector's address.
  std::unordered_map<const Word*, size_t> vectors_;
};

}  // namespace blockgraph::detail
