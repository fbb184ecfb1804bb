#pragma once

#include <nlohmann/json.hpp>

#include "blockgraph/blocks/weights/exported_weights.h"

namespace blockgraph::detail::inline exported {

/// An open .pt2 file. Deferred tensors share it, to read from later.
class ExportedArchive : public std::enable_shared_from_this<ExportedArchive> {
 public:
  /// Throws, and says what the file is instead, unless it holds an exported program.
  explicit ExportedArchive(const std::filesystem::path& path);

  const std::filesystem::path& path() const;
  /// Returns the schema's `ExportedProgram`.
  nlohmann::json program() const;
  /// The program's parameters, buffers and constants, by their paths.
  const std::map<std::string, ExportedTensor>& entries() const { return entries_; }

  /// Returns a tensor for each of `entries()`. Tied ones are one tensor, and views of one storage
  /// share their memory. With `defer`, those in the state dict are read only when they are needed.
  std::map<std::string, at::Tensor> tensors(bool defer) const;
  /// Returns the tensors among the sample inputs, in their order.
  std::vector<at::Tensor> sample_tensors() const;

  /// Gives up the file's descriptor. Each later read opens the file again.
  void close();

 private:
  at::Tensor read_storage(const PickledStorage& storage, std::string_view key) const;

  std::shared_ptr<File> file_;
  std::optional<ZipRecords> zip_;
  std::string name_;
  std::map<std::string, ExportedTensor> entries_;
};

}  // namespace blockgraph::detail::inline exported
