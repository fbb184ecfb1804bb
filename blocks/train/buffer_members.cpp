#include "blockgraph/blocks/train/buffer_members.h"

#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

BufferMembers::BufferMembers(const Tree& tree) {
  for (const auto& [block, word, original] : tree.buffer_members)
    members_.push_back({&tree.blocks[block], word, original});
}

at::Tensor BufferMembers::tensor_in(const Member& member) {
  return tensor_at(*member.word).value_or(at::Tensor());
}

BufferMembers::State BufferMembers::state_of(size_t member) const {
  const at::Tensor buffer = buffer_of(member);
  if (*members_[member].word == word_of(buffer)) return State::kRegistered;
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
    *reinterpret_cast<at::Tensor*>(const_cast<Word*>(member.word)) = tensor;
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

void BufferMembers::prepare_to_load() const {
  register_assigned();
  for (size_t m = 0; m < members_.size(); ++m) {
    const at::Tensor buffer = buffer_of(m);
    if (state_of(m) != State::kRegistered || is_lazy(buffer) ||
        buffer.is_same(at::Tensor(members_[m].original.lock())))
      continue;
    assign(members_[m], buffer.detach().clone());
  }
  register_assigned();
}

void BufferMembers::require_same_sizes(const std::map<std::string, at::Tensor>& saved) const {
  for (const auto& [path, held] : others()) {
    const auto found = saved.find(path);
    if (found != saved.end() && found->second.sizes() == held.sizes()) continue;
    fail(
        "pipeline: forward has given {} other sizes than it was saved with, and a C++ member may "
        "have kept its length. Load into a new model. Nothing has changed.",
        path);
  }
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
