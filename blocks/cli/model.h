#pragma once

#include "blockgraph/blocks/exported.h"
#include "blockgraph/blocks/net.h"

namespace blockgraph::cli {

using Tensors = std::vector<at::Tensor>;

/// A model from a file, exported or in TorchScript, which takes and returns a list of tensors.
class Model {
 public:
  /// Only a file whose name ends in .pt2 is sure to be read as data.
  explicit Model(const std::filesystem::path& file);

  const Net<ImportedModule>& net() const { return net_; }
  /// Returns null for TorchScript.
  const ExportedModule* exported() const;

  /// Returns the inputs that `specs` describe, or without any the file's samples.
  Tensors inputs(std::span<const std::string> specs) const;

  /// Calls the model, with its integer arguments as they were at the export.
  static Tensors forward(ImportedModule& module, const Tensors& inputs);
  Traced<Tensors> trace(const Tensors& inputs) const { return net_.trace_with(forward, inputs); }

 private:
  Net<ImportedModule> net_;
};

}  // namespace blockgraph::cli
