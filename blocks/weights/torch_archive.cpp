#include "blockgraph/blocks/weights/torch_archive.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "blockgraph/blocks/weights/exported_weights.h"
#include "blockgraph/blocks/weights/legacy_formats.h"
#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/blocks/weights/script_classes.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

using safetensors::quote;
using safetensors::refuse;

TorchArchive::TorchArchive(std::shared_ptr<const File> file, TorchFormat format)
    : file_(std::move(file)) {
  if (format == TorchFormat::kZip) {
    open_zip();
  } else {
    found_ = search_tensors(
        format == TorchFormat::kTar ? open_legacy_tar(*file_) : open_legacy_stream(*file_),
        [](std::string_view, std::string_view) { return true; }, file_->path());
    found_.outline.is_legacy = true;
  }
  if (found_.tensors.empty() && !found_.outline.hidden_weights.empty())
    refuse(file_->path(), found_.outline.hidden_weights);
  std::ranges::stable_sort(found_.tensors, {}, &StoredTensor::offset);
}

void TorchArchive::open_exported() {
  const std::filesystem::path& path = file_->path();
  for (auto& [key, tensor] : exported_tensors(*zip_, exported_program_name(*zip_, path), path)) {
    const PickledTensor& view = found_.views[key] = std::move(tensor.view);
    found_.tensors.push_back({key, view.dtype, view.sizes, path, view.storage.offset, view.bytes,
                              view.obstacle, /*holder_length=*/0, /*is_aside=*/tensor.is_constant});
  }
}

void TorchArchive::open_zip() {
  const ZipRecords& zip = zip_.emplace(file_);
  if (is_exported_archive(zip)) return open_exported();
  if (zip.find("byteorder")) {
    const std::string order = zip.text("byteorder", Pickle::kMaxBytes, "the byte order");
    is_big_endian_ = order == "big";
    if (!is_big_endian_ && order != "little")
      refuse(file_->path(), fmt::format("the byte order {} is unknown.", quote(order)));
  }
  PickledFile opened{.pickle = std::make_unique<const Pickle>(
                         zip.text("data.pkl", Pickle::kMaxBytes, "the pickle"), file_->path())};
  for (const Pickle::Object* id : opened.pickle->persistent()) {
    // A storage is described by "storage", its class, its key, its device and its size.
    const auto& fields = id->items[0]->items;
    if (fields.size() < 3) continue;
    const std::string record = fmt::format("data/{:.200}", fields[2]->text);
    if (const auto extent = zip.find(record))
      opened.storages[id] = {record, extent->offset, extent->bytes, dtype_named(fields[1]->text)};
  }
  ScriptClasses classes(zip);
  found_ =
      search_tensors(opened, std::bind_front(&ScriptClasses::is_state, &classes), file_->path());
}

at::Tensor TorchArchive::read_span(const PickledTensor& view, const std::string& key) const {
  const auto element = static_cast<int64_t>(c10::elementSize(view.dtype));
  const int64_t first = view.begin * element;
  const int64_t count = view.end * element - first;
  if (!zip_) {
    at::Tensor bytes = at::empty({count}, at::kByte);
    file_->read(view.storage.offset + first, bytes.mutable_data_ptr(), count);
    return bytes;
  }
  // The checksum is that of the whole record, so all of it is read.
  const std::scoped_lock lock(mutex_);
  if (shared_.first != view.storage.record) {
    shared_ = {};
    const at::Tensor bytes = at::empty({view.storage.bytes}, at::kByte);
    zip_->read(view.storage.record, bytes.mutable_data_ptr(), view.storage.bytes,
               fmt::format("the data of {}", quote(key)));
    shared_ = {view.storage.record, bytes};
  }
  if (count < view.storage.bytes) return shared_.second.narrow(0, first, count).clone();
  return std::exchange(shared_, {}).second;
}

at::Tensor TorchArchive::read(const StoredTensor& stored) const {
  const PickledTensor& view = view_of(stored);
  const auto refuse_tensor = [&](std::string_view cause) {
    refuse(file_->path(), fmt::format("cannot read {}: {:.200}.", quote(stored.key), cause));
  };
  if (!view.obstacle.empty()) refuse_tensor(view.obstacle);
  if (view.bytes == 0) return at::empty(view.sizes, view.dtype);
  at::Tensor bytes = read_span(view, stored.key);
  if (is_big_endian_) {
    const auto width = static_cast<int64_t>(c10::elementSize(c10::toRealValueType(view.dtype)));
    bytes = bytes.view({-1, width}).flip(1).view(-1);
  }
  at::Tensor tensor = bytes.view(view.dtype).as_strided(view.sizes, view.strides).contiguous();
  try {
    if (view.is_conjugated) tensor = tensor.conj().resolve_conj();
    if (view.is_negated) tensor = tensor.neg();
  } catch (const c10::Error& error) {
    refuse_tensor(message_of(error));
  }
  return tensor.variable_data();
}

}  // namespace blockgraph::detail
