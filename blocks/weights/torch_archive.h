#pragma once

#include <mutex>

#include "blockgraph/blocks/weights/file_kinds.h"
#include "blockgraph/blocks/weights/tensor_search.h"
#include "blockgraph/blocks/weights/zip_records.h"

namespace blockgraph::detail {

/// A file that torch.save, torch.jit.save or torch.export.save writes in Python, or torch::save in
/// C++. A tensor's key is its path through the dicts, lists and modules around it, joined by dots.
class TorchArchive {
 public:
  /// Reads the file's pickle, and no tensor's data.
  TorchArchive(std::shared_ptr<const File> file, TorchFormat format);

  /// Returns the tensors, with those that share a storage next to each other. An optimizer's state
  /// is left out.
  const std::vector<StoredTensor>& tensors() const { return found_.tensors; }
  const PickleOutline& outline() const { return found_.outline; }
  const PickledTensor& view_of(const StoredTensor& stored) const {
    return found_.views.at(stored.key);
  }
  /// Returns the tensor's data. Throws if it has an obstacle, or if its storage does not match its
  /// checksum.
  at::Tensor read(const StoredTensor& stored) const;

 private:
  void open_zip();
  void open_exported();
  /// Returns the bytes from the tensor's first element to its last, in memory of their own.
  at::Tensor read_span(const PickledTensor& view, const std::string& key) const;

  std::shared_ptr<const File> file_;
  /// The archive's records. The formats from before PyTorch 1.6 have none.
  std::optional<ZipRecords> zip_;
  bool is_big_endian_ = false;
  FoundTensors found_;
  /// The last record that was read, if a tensor took only a part of it. It is kept because the next
  /// tensor probably lies in it too.
  mutable std::pair<std::string, at::Tensor> shared_;
  mutable std::mutex mutex_;
};

}  // namespace blockgraph::detail
