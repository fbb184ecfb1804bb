#include "blockgraph/blocks/train/saved_values.h"

#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

SavedEntry encode_value(const std::string& name, const c10::IValue& value) {
  if (value.isInt()) return {"value/int/" + name, at::scalar_tensor(value.toInt(), at::kLong)};
  if (value.isDouble())
    return {"value/double/" + name, at::scalar_tensor(value.toDouble(), at::kDouble)};
  if (value.isBool()) return {"value/bool/" + name, at::scalar_tensor(value.toBool(), at::kBool)};
  if (value.isString()) {
    const std::string& text = value.toStringRef();
    return {"value/string/" + name, at::tensor(std::vector<uint8_t>(text.begin(), text.end()))};
  }
  if (value.isTensor() && value.toTensor().defined() && !is_lazy(value.toTensor()))
    return {"value/tensor/" + name, value.toTensor()};
  fail(
      "pipeline: the value {:?} is a {}, but only numbers, bools, strings and tensors with data "
      "can be saved.",
      name, value.tagKind());
}

c10::IValue decode_value(std::string_view type, const at::Tensor& tensor) {
  if (type == "int") return tensor.item<int64_t>();
  if (type == "double") return tensor.item<double>();
  if (type == "bool") return tensor.item<bool>();
  if (type == "string")
    return std::string(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  return tensor;
}

}  // namespace

std::vector<SavedEntry> encode_values(const SavedValues& values) {
  std::vector<SavedEntry> entries;
  for (const auto& [name, value] : values) entries.push_back(encode_value(name, value));
  return entries;
}

void ValuesOfRanks::read(int rank, const Checkpoint& file, const StoredTensor& stored) {
  constexpr std::string_view kPrefix = "value/";
  const std::string& key = stored.key;
  const size_t end = key.find('/', kPrefix.size());
  if (!key.starts_with(kPrefix) || end == std::string::npos) return;
  values_[key.substr(end + 1)][rank] = {key.substr(kPrefix.size(), end - kPrefix.size()),
                                        file.read(stored)};
}

SavedValues ValuesOfRanks::in_place_of(std::span<const int> ranks) const {
  SavedValues chosen;
  for (const auto& [name, by_rank] : values_) {
    std::vector<std::pair<int, const Value*>> found;
    for (const int rank : ranks) {
      const auto own = by_rank.find(by_rank.contains(rank) ? rank : 0);
      if (own != by_rank.end()) found.emplace_back(rank, &own->second);
    }
    const auto is_like_first = [&](const auto& other) {
      const Value& first = *found.front().second;
      return other.second == &first ||
             (other.second->type == first.type &&
              digest_of_values(other.second->tensor) == digest_of_values(first.tensor));
    };
    const bool are_alike =
        found.size() == ranks.size() && std::ranges::all_of(found, is_like_first);
    for (const auto& [rank, value] : found) {
      chosen.try_emplace(are_alike ? name : fmt::format("{}@{}", name, rank),
                         decode_value(value->type, value->tensor));
    }
  }
  return chosen;
}

}  // namespace blockgraph::detail
