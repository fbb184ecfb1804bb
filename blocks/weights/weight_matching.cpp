#include "blockgraph/blocks/weights/weight_matching.h"

#include <algorithm>
#include <set>

#include "blockgraph/blocks/imported.h"
#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/weights/key_faults.h"
#include "blockgraph/blocks/weights/state_dicts.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// "h.0.fc." for "h.0.fc.weight".
std::string_view module_of(std::string_view key) { return key.substr(0, key.rfind('.') + 1); }

std::optional<std::string> misfit(const StoredTensor& tensor, bool transpose,
                                  const BlockData& block) {
  const at::Tensor target = block.tensor();
  TensorType stored{.sizes = at::DimVector(tensor.sizes), .dtype = tensor.dtype};
  if (transpose && stored.sizes.size() != 2)
    return stored.to_string() + " is no matrix to transpose";
  if (transpose) std::swap(stored.sizes[0], stored.sizes[1]);
  // Module::to gives counters and masks the dtype of the weights. Any other change of type but one
  // between floating-point types is likelier a wrong key.
  const auto is_count = [](at::ScalarType type) {
    return type == at::kLong || type == at::kBool || type == at::kByte;
  };
  const bool from_float = at::isFloatingType(stored.dtype);
  const bool counts =
      block.type == BlockType::kBuffer && ((is_count(stored.dtype) && target.is_floating_point()) ||
                                           (from_float && block.name == "num_batches_tracked"));
  const bool convertible =
      stored.dtype == target.scalar_type() || (from_float && target.is_floating_point()) || counts;
  if (convertible && target.sizes().equals(stored.sizes)) return std::nullopt;
  return fmt::format("{}{} for {}", stored.to_string(), transpose ? " when transposed" : "",
                     TensorType::of(target).to_string());
}

class Matcher {
 public:
  Matcher(const Part& part, const Checkpoint& checkpoint, const LoadOptions& options)
      : part_(part),
        tree_(Tree::of(PartAccess::block(part))),
        ties_(tree_),
        checkpoint_(checkpoint),
        options_(options) {}

  Matching run(const std::filesystem::path& source) && {
    prefix_ =
        options_.prefix ? *options_.prefix : choose_state_dict(checkpoint_, model_keys(), source);
    for (const Block& block : part_.tensors()) {
      const int index = Tree::index_of(block);
      wanted_[ties_.first(index)];
      if (ties_.live(index) != index) result_.replaced.push_back(block.origin().tensor);
    }
    std::vector<const StoredTensor*> tensors;
    for (const StoredTensor& stored : checkpoint_.tensors()) {
      if (stored.key.starts_with(prefix_)) tensors.push_back(&stored);
    }
    if (tensors.empty() && !prefix_.empty())
      fail("load_weights: no key of {} begins with the prefix \"{}\".", source.string(), prefix_);
    add_all(tensors);
    add_leftovers();
    if (const std::string text = describe_faults(faults()); !text.empty())
      fail("load_weights: {} does not fit the model, which is unchanged.{}", source.string(), text);
    return std::move(result_);
  }

 private:
  /// A stored tensor whose key names no tensor of the model.
  struct Stray {
    const StoredTensor* stored = nullptr;
    std::string path;
  };

  std::optional<int> find_tensor(std::string_view path) const {
    const auto found = tree_.by_path.find(path);
    if (found == tree_.by_path.end() || tree_.blocks[found->second].type == BlockType::kModule)
      return std::nullopt;
    return found->second;
  }

  /// Returns the tensor at `path`, or the one that Python would compute from a tensor there.
  std::optional<int> find_tensor_behind(std::optional<std::string> path) const {
    constexpr int kMostSteps = 4;
    for (int step = 0; path && step < kMostSteps; ++step, path = weight_behind(*path)) {
      if (const auto block = find_tensor(*path)) return block;
    }
    return std::nullopt;
  }

  bool is_in_layer(int block, std::string_view class_name) const {
    const std::string_view module = module_of(tree_.blocks[block].scope->path());
    const BlockData& layer =
        tree_.blocks[module.empty() ? 0 : tree_.by_path.at(module.substr(0, module.size() - 1))];
    return layer.scope->class_name().find(class_name) != std::string::npos;
  }

  std::string key_of(const StoredTensor& stored) const { return stored.key.substr(prefix_.size()); }

  /// `map_key` is the user's code, and is asked only once for each key.
  std::optional<KeyMapping> map(const std::string& key) {
    if (!options_.map_key) return KeyMapping{key};
    const auto found = mappings_.find(key);
    if (found != mappings_.end()) return found->second;
    return mappings_.emplace(key, options_.map_key(key)).first->second;
  }

  /// Maps a key that the user may not have thought of, for which `map_key` may therefore throw.
  std::optional<KeyMapping> try_map(const std::string& key) {
    try {
      return map(key);
    } catch (const std::exception&) {
      return std::nullopt;
    }
  }

  ModelKeys model_keys() {
    ModelKeys keys{
        .has_child = [this](std::string_view name) { return tree_.by_path.contains(name); }};
    keys.by_path = [this](const std::string& path) {
      const auto block = find_tensor_behind(path);
      return block ? std::optional(ties_.first(*block)) : std::nullopt;
    };
    if (options_.map_key) {
      keys.by_map_key = [this, by_path = keys.by_path](const std::string& key) {
        auto mapping = try_map(key);
        if (const auto behind = weight_behind(key); behind && !mapping) mapping = try_map(*behind);
        return mapping ? by_path(mapping->path) : std::nullopt;
      };
    }
    for (int block = 0; block < std::ssize(tree_.blocks); ++block)
      keys.weights += tree_.blocks[block].type != BlockType::kModule && ties_.first(block) == block;
    return keys;
  }

  /// Whether `map_key` skips a computed weight's own key, and does not only rename its parts.
  bool skips(const Reparametrization& weight) {
    const std::string key = weight.key.substr(prefix_.size());
    if (try_map(key) || !mappings_.contains(key)) return false;
    const std::string part = key_of(*weight.parts[0]);
    const auto mapping = map(part);
    return !mapping ||
           (!find_tensor(mapping->path) && (mapping->path == part || options_.allow_missing));
  }

  /// Returns where a computed weight goes, or nothing if its parts are to count one by one.
  std::optional<KeyMapping> map_computed(const Reparametrization& weight) {
    for (const StoredTensor* part : weight.parts) {
      const auto mapping = map(key_of(*part));
      if (mapping ? find_tensor(mapping->path).has_value() : options_.allow_missing)
        return std::nullopt;
    }
    // A rule such as "transpose each key that ends in .weight" has to see the weight's own key.
    auto mapping = try_map(weight.key.substr(prefix_.size()));
    if (mapping && find_tensor(mapping->path)) return mapping;
    mapping = map(key_of(*weight.parts[0]));
    if (!mapping) return std::nullopt;
    mapping->path = weight_behind(mapping->path).value_or(mapping->path);
    if (find_tensor(mapping->path)) return mapping;
    computable_[mapping->path] = weight.parts[0]->sizes;
    return std::nullopt;
  }

  void add_all(const std::vector<const StoredTensor*>& tensors) {
    std::map<const StoredTensor*, std::pair<Reparametrization, KeyMapping>> computed;
    std::set<std::string> used_up;
    for (const Reparametrization& weight : find_reparametrizations(tensors)) {
      if (!weight.key.starts_with(prefix_)) continue;
      if (!skips(weight)) {
        const auto mapping = map_computed(weight);
        if (!mapping) continue;
        computed[weight.parts[0]] = {weight, *mapping};
      }
      used_up.insert(weight.key);
      for (const StoredTensor* part : weight.parts) used_up.insert(part->key);
    }
    for (const StoredTensor* stored : tensors) {
      if (const auto found = computed.find(stored); found != computed.end()) {
        const auto& [weight, mapping] = found->second;
        add({.stored = stored, .reparametrization = weight}, weight.key, mapping);
      } else if (!used_up.contains(stored->key)) {
        add_stored(*stored);
      }
    }
  }

  void add_stored(const StoredTensor& stored) {
    const std::string key = key_of(stored);
    const bool may_be_foreign = stored.is_aside || stored.holder_length > prefix_.size();
    const auto mapping = may_be_foreign ? try_map(key) : map(key);
    if (mapping && find_tensor(mapping->path))
      return add({.stored = &stored}, stored.key, *mapping);
    if (key.find("scale", module_of(key).size()) != key.npos) scales_[module_of(stored.key)] = key;
    if (stored.is_aside) return;
    // A key that has no mapping is skipped, but one for which map_key threw is decided on later.
    if (mapping || !mappings_.contains(key))
      strays_.push_back({&stored, mapping ? mapping->path : key});
  }

  /// `mapping` names a tensor of the model, and `full_key` still has the prefix.
  void add(StoredWeight weight, const std::string& full_key, const KeyMapping& mapping) {
    const std::string key = full_key.substr(prefix_.size());
    const int block = *find_tensor(mapping.path);
    weight.transpose = mapping.transpose;
    weight.block = block;
    weight.key = full_key.substr(std::min(prefix_.size(), weight.stored->holder_length));
    result_.key_start = weight.key.substr(0, weight.key.size() - key.size());
    weight.output_axis = is_in_layer(block, "ConvTranspose") ? 1 : 0;
    faults_.has_named_any = true;
    is_flat_ |= weight.stored->holder_length <= prefix_.size();
    const auto entry = wanted_.find(ties_.first(block));
    check(weight, key, entry != wanted_.end());
    if (entry == wanted_.end()) return;
    if (const auto [earlier, is_new] = keys_.try_emplace(block, key); !is_new)
      fail("load_weights: map_key sends both {} and {} to {}.", earlier->second, key, mapping.path);
    if (entry->second) {
      // Of a tied weight's keys, those inside the part count before the others.
      Load& load = result_.loads[*entry->second];
      const int top = Tree::index_of(PartAccess::block(part_));
      const auto is_inside = [&](int b) { return top <= b && b < tree_.blocks[top].end; };
      const bool inside = is_inside(block);
      if (inside == is_inside(load.source.block)) return load.tied.push_back(std::move(weight));
      if (inside) load = {.source = std::move(weight), .target = load.target};
      return;
    }
    entry->second = result_.loads.size();
    result_.loads.push_back(
        {.source = std::move(weight), .target = tree_.blocks[ties_.live(block)].tensor()});
  }

  /// Square matrices are noted in the whole model, since one `map_key` serves all of its parts.
  void check(const StoredWeight& weight, const std::string& key, bool is_wanted) {
    const StoredTensor& stored = *weight.stored;
    const BlockData& block = tree_.blocks[weight.block];
    const KeyFaults::Matrix matrix{key, weight.transpose, is_in_layer(weight.block, "Embedding")};
    const bool is_matrix = stored.sizes.size() == 2;
    if (is_matrix && stored.sizes[0] == stored.sizes[1] && stored.sizes[0] > 1)
      faults_.square.push_back(matrix);
    if (!is_wanted) return;
    if (!stored.obstacle.empty()) {
      faults_.unreadable.push_back(fmt::format("{} ({})", key, stored.obstacle));
    } else if (const auto why = misfit(stored, weight.transpose, block)) {
      faults_.misfits.push_back(fmt::format("{} ({})", key, *why));
      if (!misfit(stored, !weight.transpose, block)) faults_.flipped.push_back(matrix);
    }
  }

  /// Sorts out the stored tensors and the tensors of the part that are still without a partner.
  void add_leftovers() {
    std::set<std::vector<int64_t>> lacking;
    for (const auto& [first, load] : wanted_) {
      if (!load) lacking.insert(tree_.blocks[first].tensor().sizes().vec());
    }
    std::set<int> explained;
    for (const auto& [stored, path] : strays_) {
      // A list or a dict among the tensors of a state dict holds something else, such as losses,
      // unless it could be a misnamed part of the model.
      if (is_flat_ && stored->holder_length > prefix_.size() && !is_for_own_module(path) &&
          !lacking.contains(stored->sizes))
        continue;
      const std::string key = key_of(*stored);
      // This throws what map_key throws for a key that does count.
      map(key);
      if (const auto block = find_tensor_behind(path)) {
        const auto entry = wanted_.find(ties_.first(*block));
        if (entry == wanted_.end()) continue;
        if (!entry->second) {
          faults_.uncomputed.push_back(key);
          explained.insert(entry->first);
          continue;
        }
      }
      result_.report.unexpected.push_back(key);
      faults_.unexpected_shapes[path] = stored->sizes;
      faults_.concerns_own_module |= module_of(path).empty() || is_for_own_module(path);
    }
    for (const auto& [first, load] : wanted_) {
      if (load || explained.contains(first)) continue;
      const BlockData& block = tree_.blocks[first];
      if (predates_counter(block) || !is_persistent(block)) {
        result_.kept.push_back(block.tensor());
      } else {
        result_.report.missing.push_back(block.scope->path());
        faults_.missing_shapes[block.scope->path()] = block.tensor().sizes().vec();
      }
    }
  }

  bool predates_counter(const BlockData& block) const {
    if (!checkpoint_.outline().is_legacy || block.name != "num_batches_tracked") return false;
    const auto mean = find_tensor(fmt::format("{}running_mean", module_of(block.scope->path())));
    return mean && keys_.contains(*mean);
  }

  /// The keys of 8-bit floats that mean something only with a scale, which would be left out.
  std::vector<std::string> unscaled() const {
    std::vector<std::string> keys;
    for (const Load& load : result_.loads) {
      const StoredTensor& stored = *load.source.stored;
      const auto scale = scales_.find(module_of(stored.key));
      if (c10::isFloat8Type(stored.dtype) && scale != scales_.end())
        keys.push_back(fmt::format("{} (by {})", keys_.at(load.source.block), scale->second));
    }
    return keys;
  }

  /// Whether a key belongs to a module of the model, whose results it would then have changed.
  bool is_for_own_module(const std::string& path) const {
    std::string_view module = module_of(path);
    for (; !module.empty(); module = module_of(module.substr(0, module.size() - 1))) {
      const auto found = tree_.by_path.find(module.substr(0, module.size() - 1));
      if (found != tree_.by_path.end()) return true;
    }
    return false;
  }

  const KeyFaults& faults() {
    faults_.unscaled = unscaled();
    if (!faults_.has_named_any) faults_.hidden_weights = checkpoint_.outline().hidden_weights;
    if (!options_.allow_missing) faults_.missing = result_.report.missing;
    if (!options_.allow_unexpected) faults_.unexpected = result_.report.unexpected;
    if (!options_.map_key && !faults_.has_named_any) faults_.extensible_prefix = prefix_;
    faults_.unexpected_shapes.merge(computable_);
    return faults_;
  }

  const Part& part_;
  const Tree& tree_;
  Ties ties_;
  const Checkpoint& checkpoint_;
  const LoadOptions& options_;
  /// For the first block of each weight of the part, the position of its load.
  std::map<int, std::optional<size_t>> wanted_;
  /// The key that each block has been named by.
  std::unordered_map<int, std::string> keys_;
  /// For the modules of the checkpoint, a key that looks like a scale and is not loaded.
  std::unordered_map<std::string_view, std::string> scales_;
  std::string prefix_;
  std::unordered_map<std::string, std::optional<KeyMapping>> mappings_;
  std::vector<Stray> strays_;
  /// The weights that could be computed, but whose paths the model lacks.
  ShapesByKey computable_;
  /// Whether a key that names a tensor of the model lies in no dict below the prefix.
  bool is_flat_ = false;
  KeyFaults faults_;
  Matching result_;
};

}  // namespace

bool is_persistent(const BlockData& block) {
  const auto* imported = block.module->as<ImportedModule>();
  return imported == nullptr || imported->is_persistent(block.name);
}

Matching match_weights(const Part& part, const Checkpoint& checkpoint, const LoadOptions& options,
                       const std::filesystem::path& source) {
  return Matcher(part, checkpoint, options).run(source);
}

}  // namespace blockgraph::detail
