#include "blockgraph/blocks/scripted/attribute_watch.h"

#include <ATen/core/class_type.h>

#include <algorithm>
#include <bit>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::vector<c10::IValue> contents_of(const c10::IValue& container) {
  if (container.isObject()) return container.toObjectRef().slots();
  if (container.isList()) return container.toListRef().vec();
  if (container.isTuple()) return container.toTupleRef().elements().vec();
  std::vector<c10::IValue> contents;
  for (const auto& item : container.toGenericDict())
    contents.insert(contents.end(), {item.key(), item.value()});
  return contents;
}

std::string path_within(const c10::IValue& container, const std::string& path, size_t position) {
  if (!container.isObject()) return path;
  return join_path(path, container.toObjectRef().type()->getAttributeName(position));
}

bool is_unchanged(const c10::IValue& before, const c10::IValue& now) {
  if (before.isDouble() && now.isDouble())
    return std::bit_cast<uint64_t>(before.toDouble()) == std::bit_cast<uint64_t>(now.toDouble());
  return before.is(now);
}

void put_back(const c10::IValue& container, std::span<const c10::IValue> contents) {
  if (container.isObject()) {
    for (size_t slot = 0; const c10::IValue& value : contents)
      container.toObject()->setSlot(slot++, value);
  } else if (container.isList()) {
    container.toList().clear();
    for (const c10::IValue& value : contents) container.toList().push_back(value);
  } else {
    container.toGenericDict().clear();
    for (; !contents.empty(); contents = contents.subspan(2))
      container.toGenericDict().insert(contents[0], contents[1]);
  }
}

}  // namespace

void AttributeWatch::remember(const c10::IValue& value, const std::string& path) {
  if (!value.isObject() && !value.isList() && !value.isTuple() && !value.isGenericDict()) return;
  if (!seen_.insert(value.internalToPointer()).second) return;
  const std::vector<c10::IValue> contents = contents_of(value);
  containers_.push_back({value, path, contents});
  for (size_t position = 0; const c10::IValue& part : contents) {
    if (!part.isTensor() && part.isPtrType()) remember(part, path_within(value, path, position));
    ++position;
  }
}

std::optional<std::string> AttributeWatch::undo() const {
  std::optional<std::string> first;
  for (const auto& [value, path, contents] : containers_) {
    const std::vector<c10::IValue> now = contents_of(value);
    const auto [was, is] = std::ranges::mismatch(contents, now, is_unchanged);
    if (was == contents.end() && is == now.end()) continue;
    if (!first) first = path_within(value, path, was - contents.begin());
    put_back(value, contents);
  }
  return first;
}

}  // namespace blockgraph::detail
