#include "blockgraph/blocks/weight_matching.h"

#include <algorithm>
#include <range/v3/view/take.hpp>
#include <set>

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/weights/renamings.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::string list(std::string_view title, const std::vector<std::string>& keys,
                 std::string_view remedy) {
  constexpr size_t kShown = 20;
  if (keys.empty()) return {};
  return fmt::format("\n  {} {}: {}{}. {}", keys.size(), title,
                     fmt::join(keys | ranges::views::take(kShown), ", "),
                     keys.size() > kShown ? ", ..." : "", remedy);
}

/// "h.0.fc." for "h.0.fc.weight".
std::string_view module_of(std::string_view key) { return key.substr(0, key.rfind('.') + 1); }

std::optional<std::string> misfit(const StoredWeight& weight, const BlockData& block) {
  const at::Tensor target = block.tensor();
  TensorType stored{.sizes = at::DimVector(weight.stored->sizes), .dtype = weight.stored->dtype};
  if (stored.dtype == at::ScalarType::Undefined) return "it is sparse, quantized or of a subclass";
  if (weight.transpose && stored.sizes.size() != 2)
    return stored.to_string() + " is no matrix to transpose";
  if (weight.transpose) std::swap(stored.sizes[0], stored.sizes[1]);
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
  return fmt::format("{}{} for {}", stored.to_string(), weight.transpose ? " when transposed" : "",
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
    const std::string prefix = options_.prefix ? *options_.prefix : choose_prefix(source);
    for (const Block& block : part_.tensors()) {
      const int index = Tree::index_of(block);
      wanted_[ties_.first(index)];
      if (ties_.live(index) != index) result_.replaced.push_back(block.origin().tensor);
    }
    bool any = false;
    for (const StoredTensor& stored : checkpoint_.tensors()) {
      if (!stored.key.starts_with(prefix)) continue;
      any = true;
      add(stored, stored.key.substr(prefix.size()));
    }
    if (!any && !prefix.empty())
      fail("load_weights: no key of {} begins with the prefix \"{}\".", source.string(), prefix);
    for (const auto& [first, load] : wanted_) {
      if (load) continue;
      const BlockData& block = tree_.blocks[first];
      result_.report.missing.push_back(block.scope->path());
      missing_[block.scope->path()] = block.tensor().sizes().vec();
    }
    if (const std::string text = faults(prefix); !text.empty())
      fail("load_weights: {} does not fit the model, which is unchanged.{}", source.string(), text);
    return std::move(result_);
  }

 private:
  std::optional<int> find_tensor(std::string_view path) const {
    const auto found = tree_.by_path.find(path);
    if (found == tree_.by_path.end() || tree_.blocks[found->second].type == BlockType::kModule)
      return std::nullopt;
    return found->second;
  }

  /// `prefix`, and then the names of Python's wrappers that all keys below it begin with.
  std::string past_wrappers(std::string prefix) const {
    for (const std::string_view wrapper : {"_orig_mod", "module", "_orig_mod"}) {
      const std::string longer = fmt::format("{}{}.", prefix, wrapper);
      const auto is_inside = [&](const StoredTensor& stored) {
        return !stored.key.starts_with(prefix) || stored.key.starts_with(longer);
      };
      if (!options_.map_key && !tree_.by_path.contains(wrapper) && !checkpoint_.tensors().empty() &&
          std::ranges::all_of(checkpoint_.tensors(), is_inside))
        prefix = longer;
    }
    return prefix;
  }

  bool names_a_tensor(const std::string& prefix) const {
    return std::ranges::any_of(checkpoint_.tensors(), [&](const StoredTensor& stored) {
      return stored.key.starts_with(prefix) &&
             find_tensor(std::string_view(stored.key).substr(prefix.size()));
    });
  }

  /// The prefix of the one state dict in the file that is for this model.
  std::string choose_prefix(const std::filesystem::path& source) const {
    constexpr size_t kMostDicts = 64;
    std::string outermost = past_wrappers("");
    if (checkpoint_.state_dicts().empty() || names_a_tensor(outermost)) return outermost;
    std::vector<std::string> all, fitting;
    for (const std::string& dict : checkpoint_.state_dicts() | ranges::views::take(kMostDicts)) {
      all.push_back(past_wrappers(dict));
      if (options_.map_key || names_a_tensor(all.back())) fitting.push_back(all.back());
    }
    if (fitting.size() == 1) return fitting.front();
    if (fitting.empty()) return all.size() == 1 ? all.front() : "";
    fail("load_weights: {} holds several state dicts. Choose one by setting prefix to {:?}.",
         source.string(), fmt::join(fitting, " or "));
  }

  void add(const StoredTensor& stored, const std::string& key) {
    const auto mapping = options_.map_key ? options_.map_key(key) : KeyMapping{key};
    const auto block = mapping ? find_tensor(mapping->path) : std::nullopt;
    if (!block) {
      if (key.find("scale", module_of(key).size()) != key.npos)
        scales_[module_of(stored.key)] = key;
      if (!mapping) return;
      result_.report.unexpected.push_back(key);
      unexpected_[mapping->path] = stored.sizes;
      return;
    }
    const auto entry = wanted_.find(ties_.first(*block));
    if (entry == wanted_.end()) return;
    StoredWeight weight{&stored, mapping->transpose, *block};
    if (const auto why = misfit(weight, tree_.blocks[*block]))
      misfits_.push_back(fmt::format("{} ({})", key, *why));
    if (const auto [earlier, is_new] = keys_.try_emplace(*block, key); !is_new)
      fail("load_weights: map_key sends both {} and {} to {}.", earlier->second, key,
           mapping->path);
    if (entry->second) {
      // Of a tied weight's keys, those inside the part count before the others.
      Load& load = result_.loads[*entry->second];
      const int top = Tree::index_of(PartAccess::block(part_));
      const auto is_inside = [&](int b) { return top <= b && b < tree_.blocks[top].end; };
      const bool inside = is_inside(*block);
      if (inside == is_inside(load.source.block)) return load.tied.push_back(weight);
      if (inside) load = {.source = weight, .target = load.target};
      return;
    }
    entry->second = result_.loads.size();
    result_.loads.push_back(
        {.source = weight, .target = tree_.blocks[ties_.live(*block)].tensor()});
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

  std::string faults(const std::string& prefix) const {
    std::string text = list("of another shape or type", misfits_,
                            "Check the model's sizes, or transpose in map_key.");
    text += list("in float8 with a scale that the model has no tensor for", unscaled(),
                 "Load a checkpoint that is not quantized, or register the scales and apply them "
                 "in forward.");
    const bool lacks = !options_.allow_missing && !missing_.empty();
    const bool exceeds = !options_.allow_unexpected && !unexpected_.empty();
    if (!lacks && !exceeds) return text;

    // Either option would leave out weights that are there under another name.
    const std::vector<Renaming> renamings = find_renamings(unexpected_, missing_);
    const bool misnamed = !missing_.empty() && !unexpected_.empty();
    const bool belongs = std::ranges::any_of(
        unexpected_, [&](const auto& entry) { return is_for_own_module(entry.first); });
    if (lacks) {
      text += list(
          "missing", result_.report.missing,
          misnamed ? "Rename in map_key." : "Set allow_missing if they are to stay as they are.");
    }
    if (exceeds) {
      text += list(
          "unexpected", result_.report.unexpected,
          misnamed ? "Skip or rename in map_key."
          : belongs
              ? "Add them to the model, or skip in map_key those that its results do not depend on."
              : "Skip them in map_key, or set allow_unexpected.");
    }
    for (const Renaming& renaming : renamings) text += advice(renaming, prefix);
    return text;
  }

  std::string advice(const Renaming& renaming, const std::string& prefix) const {
    const auto bare = [](std::string_view parts) { return parts.substr(0, parts.size() - 1); };
    const auto& [from, to, at_start, keys] = renaming;
    std::string how = fmt::format("map_key replaced {:?} by {:?}", bare(from), bare(to));
    if (to.empty()) how = fmt::format("map_key removed {:?}", from);
    if (from.empty()) how = fmt::format("map_key put {:?} in front", to);
    // With a prefix, other keys are left out without a word.
    if (to.empty() && at_start && !options_.map_key && result_.loads.empty())
      how = fmt::format("prefix were {:?}", prefix + from);
    return fmt::format("\n  {} of the keys would fit if {}.", keys, how);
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
  ShapesByKey missing_, unexpected_;
  std::vector<std::string> misfits_;
  Matching result_;
};

}  // namespace

Matching match_weights(const Part& part, const Checkpoint& checkpoint, const LoadOptions& options,
                       const std::filesystem::path& source) {
  return Matcher(part, checkpoint, options).run(source);
}

}  // namespace blockgraph::detail
