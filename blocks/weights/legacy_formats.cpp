// The layouts are those that _legacy_load reads in torch/serialization.py.

#include "blockgraph/blocks/weights/legacy_formats.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Object = Pickle::Object;
using safetensors::refuse;

/// Reads pickles, numbers and storages that follow each other in a file.
class LegacyCursor {
 public:
  LegacyCursor(const File& file, int64_t offset) : file_(file), offset_(offset) {}

  void require(bool condition, std::string_view cause) const {
    if (!condition) refuse(file_.path(), fmt::format("the file is damaged: {}.", cause));
  }

  std::unique_ptr<const Pickle> pickle() {
    auto pickle = std::make_unique<const Pickle>(file_, offset_);
    offset_ += pickle->size();
    pickled_bytes_ += pickle->size();
    if (pickled_bytes_ > Pickle::kMaxBytes)
      refuse(file_.path(),
             fmt::format("the pickles are over the limit of {} bytes.", Pickle::kMaxBytes));
    return pickle;
  }

  int64_t number() {
    int64_t value = 0;
    file_.read(skip(1, sizeof(value)), &value, sizeof(value));
    return value;
  }

  /// Passes over a storage of the class `type`, and returns where it lies.
  PickledStorage storage(const Object& type) {
    const at::ScalarType dtype = dtype_named(type.text);
    require(dtype != at::ScalarType::Undefined,
            fmt::format("the class {} is no known storage", safetensors::quote(type.text)));
    const int64_t count = number();
    const int64_t offset = skip(count, static_cast<int64_t>(c10::elementSize(dtype)));
    return {.offset = offset, .bytes = offset_ - offset, .dtype = dtype};
  }

  /// Until PyTorch 0.4, a storage could be `count` elements of another, from `first` on.
  PickledStorage slice(PickledStorage whole, const Object& first, const Object& count) const {
    const auto element = static_cast<int64_t>(c10::elementSize(whole.dtype));
    require(first.integer >= 0 && count.integer >= 0 &&
                count.integer <= whole.bytes / element - first.integer,
            "a view reaches past the end of its storage");
    whole.offset += first.integer * element;
    whole.bytes = count.integer * element;
    return whole;
  }

 private:
  /// Returns the offset from before.
  int64_t skip(int64_t count, int64_t element) {
    if (count < 0 || count > (file_.size() - offset_) / element)
      refuse(file_.path(), "the file is truncated or damaged: it ends before its tensors do.");
    return std::exchange(offset_, offset_ + count * element);
  }

  const File& file_;
  int64_t offset_;
  int64_t pickled_bytes_ = 0;
};

/// The key of a storage or a tensor is a number in some places, and its digits in others.
std::string legacy_key(const Object& key) {
  constexpr size_t kLongest = 100;
  return key.kind == Object::Kind::kInteger ? std::to_string(key.integer)
                                            : std::string(key.text.substr(0, kLongest));
}

/// Returns the number in a field of a tar header, which is octal, or binary for 8 GiB and more.
std::optional<int64_t> tar_number(std::string_view field) {
  uint64_t value = 0;
  if (field.starts_with('\x80')) {
    for (const char byte : field.substr(1)) value = value << 8 | static_cast<uint8_t>(byte);
  } else if (std::from_chars(field.data(), field.data() + field.size(), value, 8).ec !=
             std::errc()) {
    return std::nullopt;
  }
  return std::in_range<int64_t>(value) ? std::optional<int64_t>(value) : std::nullopt;
}

/// Returns where the data of each of the first members begins. torch.save wrote four, and perhaps
/// an extended header for each.
std::map<std::string, int64_t> tar_members(const File& file) {
  constexpr int64_t kBlock = 512, kMostMembers = 16;
  std::map<std::string, int64_t> members;
  int64_t offset = 0;
  for (int member = 0; member < kMostMembers && offset + kBlock <= file.size(); ++member) {
    const std::string header = file.read(offset, kBlock);
    const std::optional<int64_t> bytes = tar_number(std::string_view(header).substr(124, 12));
    if (!bytes) break;
    offset += kBlock;
    if (*bytes > file.size() - offset)
      refuse(file.path(), "the file is truncated: a member of this tar archive ends early.");
    members[header.substr(0, header.find('\0'))] = offset;
    offset += (*bytes + kBlock - 1) / kBlock * kBlock;
  }
  return members;
}

using StoragesByKey = std::unordered_map<std::string, PickledStorage>;

const PickledStorage& storage_at(const StoragesByKey& storages, const Object& key,
                                 const LegacyCursor& cursor) {
  const auto found = storages.find(legacy_key(key));
  cursor.require(found != storages.end(), "a storage is missing");
  return found->second;
}

/// The member has a count, then a key, a device and a class before each storage, and then views.
StoragesByKey tar_storages(LegacyCursor cursor) {
  StoragesByKey storages;
  for (int64_t left = cursor.pickle()->root().integer; left > 0; --left) {
    const auto pickle = cursor.pickle();
    const auto& fields = pickle->root().items;
    cursor.require(fields.size() == 3, "a storage has no description");
    storages[legacy_key(*fields[0])] = cursor.storage(*fields[2]);
  }
  const auto views = cursor.pickle();
  for (const Object* view : views->root().items) {
    const auto& fields = view->items;
    cursor.require(fields.size() == 4, "a view has no description");
    storages[legacy_key(*fields[0])] =
        cursor.slice(storage_at(storages, *fields[1], cursor), *fields[2], *fields[3]);
  }
  return storages;
}

/// The member has a count, and then a key, a storage's key and a class before each tensor's shape.
std::unordered_map<std::string, PickledTensor> tar_tensors(LegacyCursor cursor,
                                                           const StoragesByKey& storages) {
  std::unordered_map<std::string, PickledTensor> tensors;
  for (int64_t left = cursor.pickle()->root().integer; left > 0; --left) {
    const auto pickle = cursor.pickle();
    const auto& fields = pickle->root().items;
    cursor.require(fields.size() == 3, "a tensor has no description");
    // The upper half of this number was left uninitialised.
    const auto dimensions = static_cast<uint32_t>(cursor.number());
    cursor.require(dimensions <= kMaxPickledDimensions, "a tensor has too many dimensions");
    PickledTensor tensor{.storage = storage_at(storages, *fields[1], cursor)};
    tensor.dtype = tensor.storage.dtype;
    for (uint32_t i = 0; i < dimensions; ++i) tensor.sizes.push_back(cursor.number());
    for (uint32_t i = 0; i < dimensions; ++i) tensor.strides.push_back(cursor.number());
    tensor.begin = cursor.number();
    tensors[legacy_key(*fields[0])] = within_storage(std::move(tensor));
  }
  return tensors;
}

}  // namespace

PickledFile open_legacy_stream(const File& file) {
  constexpr int64_t kVersion = 1001;
  LegacyCursor cursor(file, 0);
  cursor.pickle();
  cursor.require(cursor.pickle()->root().integer == kVersion, "its version is unknown");
  // The storages are little-endian, whatever this pickle says of the machine.
  cursor.pickle();
  PickledFile opened{.pickle = cursor.pickle()};

  // A storage is described by "storage", its class, its key, its device, its size and its view.
  const auto is_storage = [](const Object* id) {
    return id->items[0]->items.size() >= 5 && id->items[0]->items[0]->text == "storage";
  };
  std::unordered_map<std::string, const Object*> descriptions;
  for (const Object* id : opened.pickle->persistent()) {
    if (is_storage(id)) descriptions.emplace(legacy_key(*id->items[0]->items[2]), id->items[0]);
  }
  StoragesByKey storages;
  const auto keys = cursor.pickle();
  for (const Object* key : keys->root().items) {
    const auto found = descriptions.find(legacy_key(*key));
    cursor.require(found != descriptions.end(), "it lists a storage that its pickle lacks");
    const auto& fields = found->second->items;
    const PickledStorage storage = cursor.storage(*fields[1]);
    cursor.require(
        std::cmp_equal(storage.bytes / c10::elementSize(storage.dtype), fields[4]->integer),
        "a storage has another size than its pickle says");
    storages[found->first] = storage;
  }
  for (const Object* id : opened.pickle->persistent()) {
    if (!is_storage(id)) continue;
    const auto& fields = id->items[0]->items;
    PickledStorage storage = storage_at(storages, *fields[2], cursor);
    if (fields.size() > 5 && fields[5]->items.size() == 3)
      storage = cursor.slice(storage, *fields[5]->items[1], *fields[5]->items[2]);
    opened.storages[id] = storage;
  }
  return opened;
}

PickledFile open_legacy_tar(const File& file) {
  const std::map<std::string, int64_t> members = tar_members(file);
  const auto member = [&](const std::string& name) {
    if (!members.contains(name))
      refuse(file.path(),
             "this tar archive is cut short, or is none that torch.save wrote. If it has the "
             "weights' file in it, unpack it first.");
    return LegacyCursor(file, members.at(name));
  };
  const auto tensors = tar_tensors(member("tensors"), tar_storages(member("storages")));
  PickledFile opened{.pickle = member("pickle").pickle()};
  for (const Object* id : opened.pickle->persistent()) {
    if (const auto found = tensors.find(legacy_key(*id->items[0])); found != tensors.end())
      opened.tensors[id] = found->second;
  }
  return opened;
}

}  // namespace blockgraph::detail
