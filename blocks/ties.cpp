#include "blockgraph/blocks/ties.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "blockgraph/blocks/imported.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {

Ties::Ties(const Tree& tree) : first_(tree.blocks.size()), live_(tree.blocks.size()) {
  std::iota(first_.begin(), first_.end(), 0);
  live_ = first_;
  follow_assignments(tree);
  std::map<Extent, int> firsts;
  for (int b = 0; b < std::ssize(first_); ++b) {
    if (tree.blocks[b].type == BlockType::kModule) continue;
    const at::Tensor tensor = tree.blocks[live_[b]].tensor();
    if (tensor.defined()) first_[b] = firsts.try_emplace(Extent(tensor), b).first->second;
  }
}

// A module that no longer holds a tensor which it registered, and holds one like it which another
// block registered, has had that assigned to the member.
void Ties::follow_assignments(const Tree& tree) {
  ModelView view = tree.view("weights");
  const bool blind = view.blindness.has_value();
  std::map<int, std::set<const at::TensorImpl*>> held;
  std::map<const at::TensorImpl*, size_t> words;
  view.members().for_each_member([&](const at::Tensor& tensor, int owner) {
    if (view.tensors.contains(tensor.unsafeGetTensorImpl()) &&
        held[owner].insert(tensor.unsafeGetTensorImpl()).second)
      ++words[tensor.unsafeGetTensorImpl()];
  });
  view.registered.clear();

  for (int b = 0; b < std::ssize(live_); ++b) {
    const BlockData& block = tree.blocks[b];
    // A module from Python keeps no tensor in a member, so whatever looks like one is a stale word.
    if (block.type == BlockType::kModule || block.module->as<ImportedModule>() != nullptr) continue;
    // The members of a shared module are known under its first path.
    const Outline::Block& module = tree.modules.outline.blocks[block.outline];
    const int owner = tree.blocks[module.module].outline;
    const at::Tensor own = block.tensor();
    const std::set<const at::TensorImpl*>& members = held[owner];
    if ((blind && module.kind == Outline::Kind::kUser) ||
        members.contains(own.unsafeGetTensorImpl()))
      continue;
    std::vector<int> others;
    // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): only a sole match counts.
    for (const at::TensorImpl* member : members) {
      const ModelTensor& facts = view.tensors.at(member);
      // A true member holds a reference, beside the registry's. A stale word holds none.
      if (facts.tensor.use_count() <= words.at(member)) continue;
      if (std::ranges::count(facts.owners, owner) == 0 && member->sizes() == own.sizes() &&
          member->dtype() == own.dtype())
        others.push_back(tree.by_path.at(facts.name));
    }
    if (others.size() == 1) live_[b] = others.front();
  }
}

}  // namespace blockgraph::detail
