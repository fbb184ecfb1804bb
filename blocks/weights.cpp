#include "blockgraph/blocks/weights.h"

#include <unordered_set>

#include "blockgraph/blocks/loading.h"
#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

LoadReport load_weights(const Part& part, const std::filesystem::path& source,
                        const LoadOptions& options) {
  return detail::Loading(part, source, options).apply();
}

std::vector<std::pair<Block, at::Tensor>> detail::weights_to_save(
    const Part& part, const std::function<bool(const Block&)>& accepts) {
  const Tree& tree = Tree::of(PartAccess::block(part));
  const Ties ties(tree);
  std::unordered_set<int> saved;
  std::vector<std::pair<Block, at::Tensor>> weights;
  for (const Block& block : part.tensors()) {
    const int index = Tree::index_of(block);
    if ((!accepts || accepts(block)) && saved.insert(ties.first(index)).second)
      weights.emplace_back(block, tree.blocks[ties.live(index)].tensor());
  }
  return weights;
}

void save_weights(const Part& part, const std::filesystem::path& file, const SaveOptions& options) {
  if (is_lazy_mode())
    detail::fail("save_weights: this thread is tracing or deferring. Call it afterwards.");
  std::vector<std::pair<std::string, at::Tensor>> tensors;
  Progress progress;
  for (const auto& [block, tensor] : detail::weights_to_save(part, options.filter)) {
    if (is_lazy(tensor) && !detail::lazy_state(tensor)->absence.empty())
      detail::fail(
          "save_weights: this rank has no data for {}, which {}. Keep the result of "
          "pipeline.gather() while you save, or call the pipeline's save, whose folder "
          "load_weights reads.",
          block.path(), detail::lazy_state(tensor)->absence);
    if (is_lazy(tensor))
      detail::fail(
          "save_weights: {} has no data yet. Call blockgraph::materialize or load_weights first.",
          block.path());
    progress.bytes_total += tensor.numel() * tensor.element_size();
    tensors.emplace_back(block.path(), tensor);
  }
  if (options.filter && tensors.empty())
    detail::fail("save_weights: the filter accepts no tensor, so {} is not written.",
                 file.string());
  detail::write_checkpoint(
      file, tensors, options.max_shard_bytes,
      [&](const std::string& key, int64_t bytes) {
        progress.path = key;
        progress.bytes_done += bytes;
        if (options.progress) options.progress(progress);
      },
      options.metadata);
}

}  // namespace blockgraph
