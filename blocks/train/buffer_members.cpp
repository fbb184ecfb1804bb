#include "blockgraph/blocks/train/buffer_members.h"

#include <bit>

#include "blockgraph/lazy/members/module_regions.h"
#include "blockgraph/lazy/members/registries.h"
#include "blockgraph/lazy/members/tensor_words.h"

namespace blockgraph::detail {

BufferMembers::BufferMembers(const Tree& tree) {
  for (int b = 0; const BlockData& block : tree.blocks) {
    // The layers of libtorch write to their buffers in place.
    if (block.identity->first != b++ || block.type != BlockType::kBuffer ||
        tree.modules.outline.blocks[block.outline].kind != Outline::Kind::kUser)
      continue;
    std::vector<Region> regions;
    add_regions(block.module, block.outline, regions);
    const auto wanted = std::bit_cast<Word>(block.tensor().unsafeGetTensorImpl());
    std::vector<const Word*> holders;
    for (const Region& region : regions) {
      for (const Word& word : region.words) {
        if (region.search && word == wanted) holders.push_back(&word);
      }
    }
    // The members come before any stale words in the rest of the module's heap block.
    if (!holders.empty()) members_.push_back({&block, holders.front()});
  }
}

at::Tensor BufferMembers::tensor_in(const Member& member) {
  const Word word = *member.word;
  const std::optional<Head> head = head_at(word);
  if (!head || !is_tensor_impl(word, *head)) return {};
  using Pointer = c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(std::bit_cast<at::TensorImpl*>(word)));
}

BufferMembers::State BufferMembers::state_of(size_t member) const {
  const at::Tensor buffer = buffer_of(member);
  if (*members_[member].word == std::bit_cast<Word>(buffer.unsafeGetTensorImpl()))
    return State::kRegistered;
  const at::Tensor held = tensor_in(members_[member]);
  const bool fits = held.defined() && buffer.defined() && has_lazy_form(held) &&
                    !held.is_nested() && held.sizes() == buffer.sizes() &&
                    held.dtype() == buffer.dtype();
  return fits ? State::kAssigned : State::kOther;
}

void BufferMembers::register_assigned() const {
  for (size_t m = 0; m < members_.size(); ++m) {
    const BlockData& block = *members_[m].block;
    if (state_of(m) == State::kAssigned)
      buffers_of(*block.module)[block.name] = tensor_in(members_[m]);
  }
}

void BufferMembers::assign(const Member& member, const at::Tensor& tensor) {
  if (tensor.defined() && tensor_in(member).defined())
    *std::bit_cast<at::Tensor*>(member.word) = tensor;
}

std::map<std::string, at::Tensor> BufferMembers::others() const {
  std::map<std::string, at::Tensor> found;
  for (size_t m = 0; m < members_.size(); ++m) {
    const at::Tensor held = state_of(m) == State::kOther ? tensor_in(members_[m]) : at::Tensor();
    if (held.defined() && has_lazy_form(held) && !held.is_nested() && !is_lazy(held))
      found.emplace(members_[m].block->scope->path(), held.detach());
  }
  return found;
}

void BufferMembers::restore_others(const std::map<std::string, at::Tensor>& others) const {
  for (size_t m = 0; m < members_.size(); ++m) {
    const auto saved = others.find(members_[m].block->scope->path());
    assign(members_[m],
           saved != others.end() ? saved->second.to(buffer_of(m).device()) : buffer_of(m));
  }
}

void BufferMembers::note_forward() {
  if (forwards_++ > 0) return;
  for (size_t m = 0; m < members_.size(); ++m) {
    if (state_of(m) == State::kAssigned)
      members_[m].after_first.emplace(tensor_in(members_[m]).getIntrusivePtr());
  }
}

void BufferMembers::begin_call() {
  register_assigned();
  forwards_ = 0;
  for (Member& member : members_) member.after_first.reset();
}

void BufferMembers::roll_back() const {
  for (size_t m = 0; m < members_.size(); ++m) {
    const Member& member = members_[m];
    const bool is_setup = forwards_ > 1 && member.after_first &&
                          at::Tensor(member.after_first->lock()).is_same(tensor_in(member));
    // A table that has grown may go with a C++ member that has its length, and so stays too.
    if (state_of(m) == State::kAssigned && !is_setup) assign(member, buffer_of(m));
  }
}

}  // namespace blockgraph::detail
