#pragma once

#include <filesystem>

#include "blockgraph/lazy/draw/activation_options.h"
#include "blockgraph/lazy/draw/activations/activation_sheet.h"
#include "blockgraph/lazy/graph/batch_axes.h"

namespace blockgraph::detail {

/// Is shown the tensors of one run of a graph, and keeps of each only what is drawn.
class ActivationPictures {
 public:
  /// Checks the options. They and the graph must outlive this.
  ActivationPictures(const Graph& graph, std::filesystem::path file,
                     const ActivationOptions& options);

  bool is_batch_empty() const { return batch_ == 0; }
  void see_inputs(std::span<const at::Tensor> inputs);
  /// Right after the node ran, since a later one may overwrite its results.
  void see(NodeId id, std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs);
  /// Warns of NaN and infinity, and returns the paths.
  std::vector<std::filesystem::path> write() const;

 private:
  struct Label {
    std::string title, kind;
  };

  void choose_rows();
  void add_value(ValueId id, const at::Tensor& tensor, Shading shading);
  void add_row(const Label& label, const at::Tensor& batch, Shading shading);
  /// `blame` words the warning for a kind of fault that no earlier tensor had.
  void look_for_faults(const at::Tensor& tensor,
                       c10::function_ref<std::string(size_t fault)> blame);

  const Graph& graph_;
  const GraphData& data_;
  std::filesystem::path file_;
  const ActivationOptions& options_;
  int64_t batch_ = 0;
  Room room_;
  std::vector<std::optional<BatchAxis>> axes_;
  /// The label of each value, if it gets a row.
  std::vector<std::optional<Label>> labels_;
  /// For a result that its closed block goes on to fill through views, the last node that does.
  std::unordered_map<ValueId, NodeId> filled_by_;
  std::multimap<NodeId, std::pair<ValueId, at::Tensor>> waiting_;
  std::vector<SheetRow> rows_;
  std::array<bool, 2> faulted_{};
  std::vector<std::string> warnings_;
};

}  // namespace blockgraph::detail
