#include "blockgraph/blocks/weights/tensor_search.h"

#include <algorithm>
#include <range/v3/view/take.hpp>
#include <unordered_set>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Goes through a pickle breadth first. A state dict lies near the top, so it is found before
/// anything beside it can use up the allowance for shared objects.
class TensorSearch {
 public:
  TensorSearch(const PickledFile& file, const IsModuleState& is_state,
               const std::filesystem::path& path, bool opens_objects)
      : file_(file), is_state_(is_state), path_(path), opens_objects_(opens_objects) {}

  FoundTensors run() && {
    meet(file_.pickle->root(), {});
    // Searching a place adds others, so this loop cannot use iterators.
    for (size_t next = 0; next < places_.size();) search(places_[next++]);
    return std::move(found_);
  }

 private:
  using Object = Pickle::Object;
  using Kind = Object::Kind;
  static constexpr int kMaxDepth = 100;
  static constexpr size_t kMaxTensors = 1'000'000;
  static constexpr size_t kMaxKeyBytes = 500'000'000;
  /// Objects may be shared, so a small pickle can describe a huge tree. This many of their parts
  /// are searched once more, under another key.
  static constexpr size_t kMaxRepeats = 200'000;

  /// One way to reach an object from the root.
  struct Place {
    const Object* object = nullptr;
    const Place* parent = nullptr;
    /// The object's key in a dict. It is null in a list.
    const Object* name = nullptr;
    size_t position = 0;
    int depth = 0;
    bool is_aside = false;
  };

  static bool is_script(const Object& object) {
    return object.kind == Kind::kCall && object.state != nullptr &&
           object.text.starts_with("__torch__.");
  }

  /// Returns the dict of an object's attributes if those are to be searched, or else the object.
  const Object& contents_of(const Object* object) const {
    const bool has_attributes =
        object->entries.empty() && object->state != nullptr && !object->state->entries.empty();
    return is_script(*object) || (opens_objects_ && has_attributes) ? *object->state : *object;
  }

  /// A named tuple is pickled as a call on its items.
  size_t items_in(const Object& object) const {
    const bool is_tuple = opens_objects_ && object.kind == Kind::kCall && object.entries.empty();
    return object.kind == Kind::kList || is_tuple ? object.items.size() : 0;
  }

  /// The objects that this is asked of have few entries, and a huge shared one must cost little.
  static bool has_entry(const Object& dict, std::string_view key) {
    constexpr size_t kMostSearched = 64;
    return std::ranges::any_of(dict.entries | ranges::views::take(kMostSearched),
                               [&](const auto& entry) { return entry.first->text == key; });
  }

  static bool is_named(const Place& place) {
    return place.name != nullptr && place.name->kind == Kind::kText;
  }

  /// A key that is neither text nor an integer, such as a float, is shown by its position.
  static std::string part_of(const Place& place) {
    if (is_named(place)) return std::string(place.name->text);
    if (place.name == nullptr) return std::to_string(place.position);
    return place.name->kind == Kind::kInteger ? std::to_string(place.name->integer)
                                              : fmt::format("#{}", place.position);
  }

  /// Returns the way to a place in Python, such as ["model"].
  std::string subscripts_of(const Place& place) const {
    if (place.parent == nullptr) return {};
    const std::string part = fmt::format("{:.200}", part_of(place));
    if (&contents_of(place.parent->object) != place.parent->object)
      return subscripts_of(*place.parent) + '.' + part;
    return subscripts_of(*place.parent) +
           (is_named(place) ? fmt::format("[{:?}]", part) : fmt::format("[{}]", part));
  }

  /// Returns the key of a place, and sets the length of its start that leads to its dict or list.
  /// The attributes of a TorchScript module are paths in one model, so a module counts as neither.
  std::string key_of(const Place& place, size_t& holder_length) {
    if (place.parent == nullptr) return {};
    std::string key = key_of(*place.parent, holder_length);
    if (place.parent->parent != nullptr) key += '.';
    if (!is_script(*place.parent->object)) holder_length = key.size();
    const std::string part = part_of(place);
    key_bytes_ += part.size() + 1;
    if (key_bytes_ > kMaxKeyBytes)
      safetensors::refuse(path_,
                          fmt::format("the keys are over the limit of {} bytes.", kMaxKeyBytes));
    return key += part;
  }

  /// Takes a tensor, or queues a container. `place` says where the object lies.
  void meet(const Object& given, Place place) {
    if (given.kind < Kind::kList) return;
    if (auto tensor = tensor_of(given, file_)) return add(std::move(*tensor), place);
    const Object& object = without_type_tag(&given);
    std::string& hidden = found_.outline.hidden_weights;
    if (!is_script(object) && object.state != nullptr && has_entry(*object.state, "_modules")) {
      if (std::exchange(has_model_, true)) return;
      hidden = fmt::format(
          "this holds a whole pickled model, which only Python can open. If you trust the file, "
          "convert it there with: torch.save(torch.load(FILE, map_location=\"cpu\", "
          "weights_only=False){}.state_dict(), \"weights.pt\")",
          subscripts_of(place));
      return;
    }
    const Object& contents = contents_of(&object);
    const size_t parts = contents.entries.size() + items_in(contents);
    if (parts == 0) return;
    if (place.depth == kMaxDepth) {
      if (hidden.empty())
        hidden = fmt::format("the pickle is nested over {} deep, and is not searched below that.",
                             kMaxDepth);
      return;
    }
    place.object = &object;
    if (seen_.insert(&contents).second || may_repeat(place, parts)) places_.push_back(place);
  }

  bool may_repeat(const Place& place, size_t parts) {
    if (repeats_ + parts > kMaxRepeats) return false;
    ++repeats_;
    for (const Place* above = place.parent; above != nullptr; above = above->parent) {
      if (above->object == place.object) return false;
    }
    repeats_ += parts;
    return true;
  }

  void search(const Place& place) {
    const Object& object = *place.object;
    const Object& contents = contents_of(&object);
    const bool is_module = is_script(object);
    const bool is_optimizer = has_entry(contents, "param_groups");
    // An optimizer may keep copies of the weights under any key. A whole run has the model beside
    // them.
    if (is_optimizer && place.parent != nullptr && !has_entry(contents, "model") &&
        !has_entry(contents, "state_dict"))
      return;
    Place inner{.parent = &place, .depth = place.depth + 1, .is_aside = place.is_aside};
    for (; inner.position < items_in(contents); ++inner.position)
      meet(*contents.items[inner.position], inner);
    for (const auto& [name, value] : contents.entries) {
      inner.name = name;
      const bool is_attribute = is_module && value->kind >= Kind::kList && !is_script(*value) &&
                                !is_state_(object.text, name->text);
      inner.is_aside = place.is_aside || is_attribute;
      if (!is_optimizer || (name->text != "state" && name->text != "param_groups"))
        meet(*value, inner);
      ++inner.position;
    }
  }

  void add(PickledTensor view, const Place& place) {
    if (++tensors_ > kMaxTensors)
      safetensors::refuse(path_, fmt::format("the pickle has over {} tensors.", kMaxTensors));
    StoredTensor stored{.is_aside = place.is_aside || (place.name != nullptr && !is_named(place))};
    stored.key = key_of(place, stored.holder_length);
    if (is_named(place) && !stored.is_aside && stored.holder_length > 0) {
      std::string prefix = stored.key.substr(0, stored.holder_length);
      if (prefixes_.insert(prefix).second) found_.outline.state_dicts.push_back(std::move(prefix));
    }
    const auto [entry, is_new] = positions_.try_emplace(stored.key, found_.tensors.size());
    if (is_new) {
      found_.tensors.push_back(std::move(stored));
    } else if (found_.views.at(entry->first) != view) {
      view = {.obstacle = "two different tensors have this key"};
    }
    StoredTensor& kept = found_.tensors[entry->second];
    kept.file = path_;
    kept.dtype = view.dtype;
    kept.sizes = view.sizes;
    kept.offset = view.storage.offset;
    kept.bytes = view.bytes;
    kept.obstacle = view.obstacle;
    found_.views[entry->first] = std::move(view);
  }

  const PickledFile& file_;
  const IsModuleState& is_state_;
  const std::filesystem::path& path_;
  bool opens_objects_;
  /// A deque keeps each place where its children point.
  std::deque<Place> places_;
  std::unordered_set<const Object*> seen_;
  std::unordered_set<std::string> prefixes_;
  std::unordered_map<std::string, size_t> positions_;
  size_t tensors_ = 0, key_bytes_ = 0, repeats_ = 0;
  bool has_model_ = false;
  FoundTensors found_;
};

}  // namespace

FoundTensors search_tensors(const PickledFile& file, const IsModuleState& is_state,
                            const std::filesystem::path& path) {
  FoundTensors found = TensorSearch(file, is_state, path, /*opens_objects=*/false).run();
  if (!found.tensors.empty()) return found;
  return TensorSearch(file, is_state, path, /*opens_objects=*/true).run();
}

}  // namespace blockgraph::detail
