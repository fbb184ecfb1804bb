#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/graph/stages.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

using detail::Tree;

Part::Part(const Block& block) : block_(block), tensors_{block} {
  if (block.type() != BlockType::kModule) return;
  tensors_ = block.parameters();
  std::ranges::copy(block.buffers(), std::back_inserter(tensors_));
  std::ranges::sort(tensors_, {}, Tree::index_of);
}

Part::Part(const Block& root, const Graph& graph, const std::function<bool(int)>& has_stage)
    : Part(root) {
  const detail::GraphData& data = detail::GraphAccess::data(graph);
  std::vector<int> stages = detail::stages_of(data);
  stages.resize(data.nodes.size());
  struct Use {
    bool here = false;
    int last = 0;
  };
  std::unordered_map<std::string_view, Use> uses;
  constants_.emplace();
  for (size_t n = 0; n < data.nodes.size(); ++n) {
    for (const ValueId input : data.nodes[n].inputs) {
      const detail::ValueData& value = data[input];
      if (value.role == Role::kConstant && has_stage(stages[n]))
        constants_->push_back(value.source.get());
      if (value.role != Role::kParameter && value.role != Role::kBuffer) continue;
      Use& use = uses[value.name];
      use = {use.here || has_stage(stages[n]), stages[n]};
    }
  }
  int previous = stages.empty() || !data.stage_floors.empty() ? 0 : std::ranges::min(stages);
  // A stage that reads one of some tied tensors has them all.
  const detail::Ties ties(Tree::of(root));
  std::unordered_map<int, bool> is_here;
  for (const Block& tensor : tensors_) {
    if (const auto use = uses.find(tensor.path()); use != uses.end())
      is_here[ties.first(Tree::index_of(tensor))] |= use->second.here;
  }
  std::vector<Block> chosen;
  for (const Block& tensor : tensors_) {
    const auto use = uses.find(tensor.path());
    previous = use != uses.end() ? use->second.last : tensor.scope()->stage_id().value_or(previous);
    const auto read = is_here.find(ties.first(Tree::index_of(tensor)));
    if (read != is_here.end() ? read->second : has_stage(previous)) chosen.push_back(tensor);
  }
  tensors_ = std::move(chosen);
}

Part TracedGraph::stage(int id) const {
  std::vector<int> stages = detail::stages_of(detail::GraphAccess::data(graph()));
  stages.resize(graph().nodes().size());
  if (std::ranges::count(stages, id) == 0) {
    detail::fail("stage: no op is in stage {}. Set it on a block with config().stage_id({}).", id,
                 id);
  }
  return PartAccess::of_stages(traced_->root(), graph(), [id](int stage) { return stage == id; });
}

void PartAccess::note_ties(const Part& part) {
  const auto is_shared = [](const Block& block) {
    const at::Tensor tensor = block.origin().tensor;
    return is_lazy(tensor) && tensor.storage().use_count() > 1;
  };
  if (std::ranges::none_of(part.tensors_, is_shared)) return;
  for (const detail::BlockData& block : Tree::of(part.block_).blocks) {
    if (block.type != BlockType::kModule) detail::note_alias(block.tensor());
  }
}

std::vector<at::Tensor> PartAccess::all_tensors(const Part& part) {
  std::vector<at::Tensor> tensors = part.constants_.value_or(std::vector<at::Tensor>());
  for (const Block& block : part.tensors_) tensors.push_back(block.origin().tensor);
  if (is_stage(part) || part.block_.type() != BlockType::kModule) return tensors;
  const detail::ModelView view =
      Tree::of(part.block_).view("materialize", Tree::index_of(part.block_));
  std::vector<at::Tensor> others;
  // A tensor that is missed would stay without data, so this looks under any allocator.
  detail::Members(view.modules, view.registered, /*follows=*/true)
      .for_each_member([&](const at::Tensor& tensor, int /*owner*/) {
        if (!view.tensors.contains(tensor.unsafeGetTensorImpl())) others.push_back(tensor);
      });
  if (others.empty()) return tensors;
  // One that another block registers is that block's, and may be here as a stale word alone.
  std::unordered_set<const at::TensorImpl*> registered;
  for (const detail::BlockData& block : Tree::of(part.block_).blocks) {
    if (block.type != BlockType::kModule) registered.insert(block.tensor().unsafeGetTensorImpl());
  }
  for (const at::Tensor& tensor : others) {
    if (!registered.contains(tensor.unsafeGetTensorImpl())) tensors.push_back(tensor);
  }
  return tensors;
}

}  // namespace blockgraph
