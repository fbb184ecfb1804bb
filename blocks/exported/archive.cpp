#include "blockgraph/blocks/exported/archive.h"

#include <ATen/ops/empty.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "blockgraph/blocks/weights/file_kinds.h"
#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

/// Returns the tensor that `view` describes, over `bytes`, which hold its whole storage.
at::Tensor view_over(const at::Tensor& bytes, const PickledTensor& view) {
  if (view.bytes == 0) return at::empty(view.sizes, view.dtype);
  // Loading a bool from any byte but 0 or 1 is undefined behaviour.
  if (view.dtype == at::kBool) bytes.slice(0, view.begin, view.end).clamp_max_(1);
  return at::empty({0}, view.dtype)
      .set_(bytes.storage(), view.begin, view.sizes, view.strides)
      .variable_data();
}

/// Adds the tensors in a pickled argument to `views`, in the order in which PyTorch flattens it.
void collect_samples(const Pickle::Object& object, const PickledFile& file, int depth,
                     int64_t& visits, std::vector<PickledTensor>& views) {
  constexpr int64_t kMaxDepth = 200, kMaxVisits = 1'000'000;
  if (depth > kMaxDepth || ++visits > kMaxVisits) fail("its sample inputs are damaged.");
  if (const auto view = tensor_of(object, file)) return views.push_back(*view);
  for (const Pickle::Object* item : object.items)
    collect_samples(*item, file, depth + 1, visits, views);
  for (const auto& [key, value] : object.entries)
    collect_samples(*value, file, depth + 1, visits, views);
  if (object.state != nullptr) collect_samples(*object.state, file, depth + 1, visits, views);
}

}  // namespace

ExportedArchive::ExportedArchive(const std::filesystem::path& path)
    : file_(std::make_shared<File>(safetensors::kFormatName, path, File::Mode::kRead)) {
  if (torch_format_of(*file_) != TorchFormat::kZip) {
    refuse_other_formats(*file_);
    fail("this is no zip archive, so torch.export.save did not write it.");
  }
  constexpr int64_t kFirstEntryBytes = 100;
  if (file_->read(0, std::min(file_->size(), kFirstEntryBytes))
          .find("serialized_exported_program.json") != std::string::npos) {
    fail("an early version of torch.export wrote this. Export again with PyTorch 2.11 or later.");
  }
  const ZipRecords& zip = zip_.emplace(file_);
  if (!is_exported_archive(zip)) {
    fail("{}", zip.find("constants.pkl")
                   ? "this is TorchScript. Open it with blockgraph::wrap(torch::jit::load(file))."
               : zip.find("data.pkl")
                   ? "torch.save wrote this, so it has no graph. Save the model with "
                     "torch.export.save, or give the file to load_weights."
                   : "this archive is damaged, or torch.export.save did not write it.");
  }
  name_ = exported_program_name(zip, path);
  entries_ = exported_tensors(zip, name_, path);
}

const std::filesystem::path& ExportedArchive::path() const { return file_->path(); }

void ExportedArchive::close() { file_->close_between_reads(); }

nlohmann::json ExportedArchive::program() const {
  return read_exported_json(*zip_, fmt::format("models/{}.json", name_), path());
}

at::Tensor ExportedArchive::read_storage(const PickledStorage& storage,
                                         std::string_view key) const {
  at::Tensor bytes = at::empty({storage.bytes}, at::kByte);
  if (storage.bytes == 0) return bytes;
  zip_->read(storage.record, bytes.mutable_data_ptr(), storage.bytes,
             fmt::format("the data of {}", safetensors::quote(key)));
  return bytes;
}

std::map<std::string, at::Tensor> ExportedArchive::tensors(bool defer) const {
  using Entry = std::pair<const std::string, ExportedTensor>;
  std::map<std::string, std::vector<const Entry*>> by_record;
  for (const Entry& entry : entries_) {
    const PickledTensor& view = entry.second.view;
    if (!view.obstacle.empty())
      fail("cannot read {}: {}.", safetensors::quote(entry.first), view.obstacle);
    by_record[view.storage.record].push_back(&entry);
  }
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [record, sharers] : by_record) {
    const auto& [first_path, first] = *sharers.front();
    // A deferred tensor has a storage to itself, so different views of one are read at once.
    const auto is_whole_weight = [&](const Entry* entry) {
      const PickledTensor& view = entry->second.view;
      return !entry->second.is_constant && view == first.view && view.begin == 0 &&
             view.bytes == view.storage.bytes &&
             view.end * c10::elementSize(view.dtype) == static_cast<size_t>(view.bytes);
    };
    const bool is_deferred = defer && std::ranges::all_of(sharers, is_whole_weight);
    const at::Tensor bytes =
        is_deferred ? at::Tensor() : read_storage(first.view.storage, first_path);
    const auto make = [&](const PickledTensor& view) {
      if (!is_deferred) return view_over(bytes, view);
      return defer_reading({at::DimVector(view.sizes), at::DimVector(view.strides), view.dtype},
                           [archive = shared_from_this(), view, key = first_path] {
                             return view_over(archive->read_storage(view.storage, key), view);
                           });
    };
    using Identity =
        std::tuple<bool, bool, at::ScalarType, int64_t, std::vector<int64_t>, std::vector<int64_t>>;
    std::map<Identity, at::Tensor> made;
    for (const Entry* entry : sharers) {
      const auto& [view, is_parameter, requires_grad, is_constant] = entry->second;
      const auto [known, is_new] = made.try_emplace(
          {is_parameter, is_constant, view.dtype, view.begin, view.sizes, view.strides});
      // Empty tensors share a record without being tied.
      if (is_new || view.bytes == 0) known->second = make(view);
      tensors[entry->first] = known->second;
    }
  }
  return tensors;
}

std::vector<at::Tensor> ExportedArchive::sample_tensors() const {
  const std::string record = fmt::format("data/sample_inputs/{}.pt", name_);
  const auto extent = zip_->find(record);
  if (!extent || extent->bytes == 0) fail("it was saved without sample inputs.");
  // They are an archive of torch.save inside this one.
  const std::string inner = zip_->text(record, extent->bytes, "the sample inputs");
  caffe2::serialize::PyTorchStreamReader reader(
      std::make_shared<caffe2::serialize::MemoryReadAdapter>(inner.data(), inner.size()));
  const auto read = [&](const std::string& name) {
    const auto size = static_cast<int64_t>(reader.getRecordSize(name));
    if (std::cmp_greater(size, inner.size())) fail("its sample inputs are damaged.");
    at::Tensor bytes = at::empty({size}, at::kByte);
    if (size > 0) reader.getRecord(name, bytes.mutable_data_ptr(), size);
    return bytes;
  };
  const at::Tensor pickle = read("data.pkl");
  PickledFile file{
      .pickle = std::make_unique<const Pickle>(
          std::string(static_cast<const char*>(pickle.const_data_ptr()), pickle.nbytes()), path())};
  std::map<std::string, at::Tensor> storages;
  for (const Pickle::Object* id : file.pickle->persistent()) {
    // A storage is described by "storage", its class, its key, its device and its size.
    const auto& fields = id->items[0]->items;
    if (fields.size() < 3) continue;
    const auto [storage, is_new] =
        storages.try_emplace(fmt::format("data/{:.200}", fields[2]->text));
    if (is_new) storage->second = read(storage->first);
    file.storages[id] = {storage->first, 0, storage->second.numel(), dtype_named(fields[1]->text)};
  }
  std::vector<PickledTensor> views;
  int64_t visits = 0;
  collect_samples(file.pickle->root(), file, 0, visits, views);
  std::vector<at::Tensor> tensors;
  for (const PickledTensor& view : views) {
    if (!view.obstacle.empty()) fail("cannot read a sample input: {}.", view.obstacle);
    tensors.push_back(view_over(storages.at(view.storage.record), view));
  }
  return tensors;
}

}  // namespace blockgraph::detail::inline exported
