#include "blockgraph/blocks/weights/state_dicts.h"

#include <algorithm>
#include <range/v3/view/take.hpp>
#include <range/v3/view/transform.hpp>
#include <set>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

struct StateDict {
  std::string prefix;
  std::vector<const StoredTensor*> tensors;
  /// Whether the dict is under a key that training scripts use for the model's own state.
  bool has_usual_name = false;
  /// The number of the model's weights that its keys name.
  size_t named = 0;
};

bool is_usual_name(std::string_view prefix) {
  prefix.remove_suffix(1);
  const std::string_view name = prefix.substr(prefix.rfind('.') + 1);
  return name == "state_dict" || name == "model" || name == "model_state_dict" ||
         name == "model_state" || name == "module" || name == "net";
}

class StateDictChoice {
 public:
  StateDictChoice(const Checkpoint& checkpoint, const ModelKeys& model)
      : checkpoint_(checkpoint), model_(model) {
    std::unordered_map<std::string_view, size_t> positions;
    for (const std::string& prefix : checkpoint.outline().state_dicts) {
      positions[prefix] = nested_.size();
      nested_.push_back({.prefix = prefix, .has_usual_name = is_usual_name(prefix)});
    }
    for (const StoredTensor& stored : checkpoint.tensors()) {
      if (stored.is_aside) continue;
      all_.push_back(&stored);
      if (stored.holder_length == 0) outermost_.push_back(&stored);
      const auto dict =
          positions.find(std::string_view(stored.key).substr(0, stored.holder_length));
      if (dict != positions.end()) nested_[dict->second].tensors.push_back(&stored);
    }
    std::erase_if(nested_, [](const StateDict& dict) { return dict.tensors.empty(); });
  }

  std::string run(const std::filesystem::path& source) && {
    StateDict root{.tensors = all_};
    const std::string unwrapped = past_wrappers("", outermost_.empty() ? all_ : outermost_);
    if (nested_.empty()) {
      if (!unwrapped.empty()) judge(root, unwrapped);
      return root.prefix;
    }
    const std::vector<StateDict> fitting = fitting_dicts();
    const auto is_whole = [&](const StateDict& dict) { return dict.named == model_.weights; };
    const auto whole = std::ranges::find_if(fitting, is_whole);
    // Masks, gradients or averages may have some of the model's keys too, but seldom all.
    const bool stands_out = std::ranges::count_if(fitting, is_whole) == 1 &&
                            whole->has_usual_name &&
                            std::ranges::count_if(fitting, &StateDict::has_usual_name) == 1;

    if (stands_out) drop_namesakes(root, *whole);
    const bool has_paths = count_named(root.tensors, "", model_.by_path) > 0 ||
                           count_named(root.tensors, unwrapped, model_.by_path) > 0;
    judge(root, unwrapped);
    if (has_paths && stands_out && !is_whole(root)) refuse_choice(source, {root, *whole});
    const auto is_beaten = [&](const StateDict& dict) { return dict.named < root.named; };
    // A map_key that names weights by the file's whole keys, but none of a dict's, leaves that dict
    // out.
    const auto is_left_out = [&](const StateDict& dict) {
      return model_.by_map_key && count_named(dict.tensors, "", model_.by_map_key) == 0;
    };
    const bool is_ahead =
        whole != fitting.end() ? is_left_out(*whole) : std::ranges::all_of(fitting, is_beaten);
    if (has_paths || (root.named > 0 && is_ahead)) return root.prefix;
    if (stands_out) return whole->prefix;
    if (fitting.empty()) return likeliest().value_or(root.prefix);
    if (fitting.size() > 1) refuse_choice(source, fitting);
    if (!fitting.front().has_usual_name) require_no_likelier(source, fitting.front());
    return fitting.front().prefix;
  }

 private:
  [[noreturn]] static void refuse_choice(const std::filesystem::path& source,
                                         const std::vector<StateDict>& dicts) {
    constexpr size_t kShown = 20;
    fail("load_weights: {} holds several state dicts. Choose one by setting prefix to {:?}.",
         source.string(),
         fmt::join(
             dicts | ranges::views::take(kShown) | ranges::views::transform(&StateDict::prefix),
             " or "));
  }

  /// The only dict that fits may hold gradients or averages, while the model's own has other names
  /// or cannot be read.
  void require_no_likelier(const std::filesystem::path& source, const StateDict& only) const {
    if (const std::string& hidden = checkpoint_.outline().hidden_weights; !hidden.empty()) {
      fail("load_weights: {}: {}\nTo load the tensors beside that, set prefix to {:?}.",
           source.string(), hidden, only.prefix);
    }
    for (const StateDict& other : nested_) {
      if (other.has_usual_name && other.named == 0 &&
          std::ranges::equal(other.tensors, only.tensors, {}, &StoredTensor::sizes,
                             &StoredTensor::sizes))
        refuse_choice(source, {other, only});
    }
  }

  /// Takes out of `root` each tensor that has a key of `whole` and another shape, since it is no
  /// version of that weight.
  static void drop_namesakes(StateDict& root, const StateDict& whole) {
    std::unordered_map<std::string_view, const StoredTensor*> by_key;
    for (const StoredTensor* stored : whole.tensors)
      by_key[std::string_view(stored->key).substr(whole.prefix.size())] = stored;
    std::erase_if(root.tensors, [&](const StoredTensor* stored) {
      const auto namesake = by_key.find(stored->key);
      return stored->holder_length == 0 && namesake != by_key.end() &&
             namesake->second->sizes != stored->sizes;
    });
  }

  using Tensors = std::vector<const StoredTensor*>;

  /// Returns `prefix`, and then the names of Python's wrappers that all keys below it begin with.
  std::string past_wrappers(std::string prefix, const Tensors& tensors) const {
    for (const std::string_view wrapper : {"_orig_mod", "module", "_orig_mod"}) {
      const std::string longer = fmt::format("{}{}.", prefix, wrapper);
      const auto is_inside = [&](const StoredTensor* stored) {
        return stored->key.starts_with(longer);
      };
      if (!model_.has_child(wrapper) && !tensors.empty() && std::ranges::all_of(tensors, is_inside))
        prefix = longer;
    }
    return prefix;
  }

  static size_t count_named(const Tensors& tensors, const std::string& prefix,
                            const ModelKeys::WeightOf& weight_of) {
    std::set<int> weights;
    for (const StoredTensor* stored : tensors) {
      if (!stored->key.starts_with(prefix)) continue;
      if (const auto weight = weight_of(stored->key.substr(prefix.size()))) weights.insert(*weight);
    }
    return weights.size();
  }

  /// Counts what `dict` names, and lengthens its prefix to `unwrapped`. A `map_key` may take the
  /// wrappers' names off by itself, so it gets the keys with those first.
  void judge(StateDict& dict, const std::string& unwrapped) const {
    if (model_.by_map_key) {
      dict.named = count_named(dict.tensors, dict.prefix, model_.by_map_key);
      if (dict.named > 0) return;
    }
    dict.named = count_named(dict.tensors, unwrapped,
                             model_.by_map_key ? model_.by_map_key : model_.by_path);
    if (dict.named > 0 || !model_.by_map_key) dict.prefix = unwrapped;
  }

  /// Whether one dict was saved under two keys, so that it does not matter which is taken.
  bool are_one_dict(const StateDict& a, const StateDict& b) const {
    return std::ranges::equal(a.tensors, b.tensors, [&](const auto* x, const auto* y) {
      return x->key.substr(a.prefix.size()) == y->key.substr(b.prefix.size()) &&
             checkpoint_.are_one_tensor(*x, *y);
    });
  }

  /// Returns the nested dicts that name any of the model's weights, without repeats.
  std::vector<StateDict> fitting_dicts() {
    constexpr size_t kMostCompared = 64;
    std::vector<StateDict> fitting;
    for (StateDict& dict : nested_) {
      judge(dict, past_wrappers(dict.prefix, dict.tensors));
      const auto is_repeat = [&](const StateDict& other) { return are_one_dict(dict, other); };
      if (dict.named > 0 &&
          std::ranges::none_of(fitting | ranges::views::take(kMostCompared), is_repeat))
        fitting.push_back(dict);
    }
    return fitting;
  }

  /// Where no key fits, this returns the dict whose keys the error should be about.
  std::optional<std::string> likeliest() const {
    const auto usual = std::ranges::find_if(nested_, &StateDict::has_usual_name);
    if (usual != nested_.end()) return usual->prefix;
    if (nested_.size() > 1 || nested_[0].tensors.size() < outermost_.size()) return std::nullopt;
    return nested_[0].prefix;
  }

  const Checkpoint& checkpoint_;
  const ModelKeys& model_;
  /// These are all tensors that count as state, and those that lie directly in the outermost dict.
  Tensors all_, outermost_;
  std::vector<StateDict> nested_;
};

}  // namespace

std::string choose_state_dict(const Checkpoint& checkpoint, const ModelKeys& model,
                              const std::filesystem::path& source) {
  return StateDictChoice(checkpoint, model).run(source);
}

}  // namespace blockgraph::detail
