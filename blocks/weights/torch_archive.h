#pragma once

#include <mutex>

#include "blockgraph/blocks/weights/safetensors.h"

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace blockgraph::detail {

/// The zip archive that torch.save writes in Python, or torch::save in C++. The key of a tensor is
/// its path through the dicts, lists and modules around it, joined by dots.
class TorchArchive {
 public:
  /// Reads the archive's pickle, and no tensor's data.
  explicit TorchArchive(const std::shared_ptr<const File>& file);
  TorchArchive(const TorchArchive&) = delete;
  TorchArchive& operator=(const TorchArchive&) = delete;
  ~TorchArchive();

  /// Those that share a storage follow each other. An optimizer's state is left out.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  /// The prefixes of the dicts below the outermost one that hold nothing but named tensors.
  const std::vector<std::string>& state_dicts() const { return state_dicts_; }
  at::Tensor read(const StoredTensor& stored) const;

 private:
  class Walk;
  /// Where in one of the archive's records a tensor lies.
  struct View {
    std::string record;
    int64_t record_bytes = 0;
    int64_t offset = 0;
    std::vector<int64_t> strides;
  };

  std::filesystem::path path_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> zip_;
  std::vector<StoredTensor> tensors_;
  std::map<std::string, View> views_;
  std::vector<std::string> state_dicts_;
  /// The last record of which a tensor took only a part, since the next may well lie in it too.
  mutable std::pair<std::string, at::Tensor> shared_;
  mutable std::mutex mutex_;
};

}  // namespace blockgraph::detail
