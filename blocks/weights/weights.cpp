#include "blockgraph/blocks/weights.h"

#include <unordered_map>
#include <unordered_set>

#include "blockgraph/blocks/builders.h"
#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/weights/loading.h"
#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/blocks/weights/weight_matching.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

/// Returns the key of each tensor of `part` that is to be saved, by its path. A tied weight is left
/// out only if `map_key` skips all of its paths.
std::unordered_map<std::string, KeyMapping> keys_to_save(const Part& part,
                                                         const SaveOptions& options) {
  const detail::Tree& tree = detail::Tree::of(PartAccess::block(part));
  const detail::Ties ties(tree);
  std::multimap<int, int> tied;
  for (int block = 0; options.map_key && block < std::ssize(tree.blocks); ++block) {
    if (tree.blocks[block].type != BlockType::kModule) tied.emplace(ties.first(block), block);
  }
  std::unordered_map<std::string, KeyMapping> keys;
  for (const Block& block : part.tensors()) {
    if (options.filter && !options.filter(block)) continue;
    const int index = detail::Tree::index_of(block);
    if (!detail::is_persistent(tree.blocks[index])) continue;
    auto mapping = options.map_key ? options.map_key(block.path()) : KeyMapping{block.path()};
    for (auto [other, end] = tied.equal_range(ties.first(index)); !mapping && other != end;
         ++other) {
      if (other->second != index)
        mapping = options.map_key(tree.blocks[other->second].scope->path());
    }
    if (mapping) keys[block.path()] = std::move(*mapping);
  }
  return keys;
}

/// Replaces each of the `weights` that has a builder with its result, and drops the parameters that
/// were registered for those builders.
void apply_builders(std::vector<std::pair<Block, at::Tensor>>& weights, SaveBuilt choice) {
  std::vector<Block> built;
  for (const auto& [block, tensor] : weights) {
    if (detail::has_builder(block)) built.push_back(block);
  }
  if (built.empty()) return;
  if (choice == SaveBuilt::kRefuse) {
    detail::fail(
        "save_weights: {} has a builder, whose effect the file would lack. Pass {{.built = "
        "bg::SaveBuilt::kResult}} to save what the builder gives, or kOriginal to save the tensor "
        "itself.",
        built.front().path());
  }
  const detail::Built results = detail::run_builders("save_weights", built);
  for (size_t next = 0; auto& [block, tensor] : weights) {
    if (detail::has_builder(block)) tensor = results.tensors[next++];
  }
  std::erase_if(weights, [&](const auto& weight) {
    return results.parameters.contains(weight.second.unsafeGetTensorImpl());
  });
}

}  // namespace

LoadReport load_weights(const Part& part, const std::filesystem::path& source,
                        const LoadOptions& options) {
  return detail::Loading(part, source, options).apply();
}

KeyMap inverse_map_key(const Part& part, const std::filesystem::path& source,
                       const LoadOptions& options) {
  const detail::Checkpoint checkpoint(source);
  const detail::Tree& tree = detail::Tree::of(PartAccess::block(part));
  const detail::Ties ties(tree);
  std::unordered_map<std::string, KeyMapping> by_path;
  std::unordered_map<int, KeyMapping> by_tie;
  detail::Matching matching = detail::match_weights(part, checkpoint, options, source);
  for (detail::Load& load : matching.loads) {
    load.tied.push_back(load.source);
    for (const detail::StoredWeight& weight : load.tied) {
      by_path[tree.blocks[weight.block].scope->path()] =
          by_tie[ties.first(weight.block)] = {weight.key, weight.transpose};
    }
  }
  // A tied weight that is saved under a path which the file lacks takes the key that it came from.
  for (const Block& block : part.tensors()) {
    const auto tie = by_tie.find(ties.first(detail::Tree::index_of(block)));
    if (tie != by_tie.end()) by_path.try_emplace(block.path(), tie->second);
  }
  // A tensor that the file lacks is saved so that these options load it, if its path as a key does
  // that.
  for (const Block& block : part.tensors()) {
    if (by_path.contains(block.path())) continue;
    try {
      const auto mapping =
          options.map_key ? options.map_key(block.path()) : KeyMapping{block.path()};
      if (mapping && mapping->path == block.path())
        by_path[block.path()] = {matching.key_start + block.path(), mapping->transpose};
    } catch (const std::exception&) {
      continue;  // map_key need not know a key that the file lacks.
    }
  }
  return [by_path = std::move(by_path)](const std::string& path) {
    const auto found = by_path.find(path);
    return found == by_path.end() ? KeyMapping{path} : found->second;
  };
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
  const auto mappings = keys_to_save(part, options);
  const auto accepts = [&](const Block& block) { return mappings.contains(block.path()); };
  std::unordered_map<std::string, std::string> paths;
  Progress progress;
  auto weights = detail::weights_to_save(part, accepts);
  if (options.built != SaveBuilt::kOriginal) apply_builders(weights, options.built);
  for (const auto& [block, tensor] : weights) {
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
    const auto& [key, transpose] = mappings.at(block.path());
    if (key.empty()) detail::fail("save_weights: map_key gives {} an empty key.", block.path());
    if (const auto [earlier, is_new] = paths.try_emplace(key, block.path()); !is_new)
      detail::fail("save_weights: map_key sends both {} and {} to {}.", earlier->second,
                   block.path(), key);
    if (transpose && tensor.dim() != 2)
      detail::fail("save_weights: map_key transposes {}, which is no matrix.", block.path());
    tensors.emplace_back(key, transpose ? tensor.detach().t() : tensor);
  }
  if ((options.filter || options.map_key) && tensors.empty())
    detail::fail("save_weights: {} accepts no tensor, so {} is not written.",
                 !options.map_key ? "the filter"
                 : options.filter ? "the filter with map_key"
                                  : "map_key",
                 file.string());
  detail::write_checkpoint(
      file, tensors, options.max_shard_bytes,
      [&](const std::string& key, int64_t bytes) {
        progress.path = paths.at(key);
        progress.bytes_done += bytes;
        if (options.progress) options.progress(progress);
      },
      options.metadata);
}

}  // namespace blockgraph
