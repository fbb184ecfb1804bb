#pragma once

#include <filesystem>

#include "blockgraph/blocks/imported.h"
#include "blockgraph/lazy/graph/dim.h"

namespace blockgraph {

/// A program that torch.export.save wrote, as a module with Python's paths, classes and ties.
class BLOCKGRAPH_API ExportedModule : public ImportedModule {
 public:
  struct State;

  /// `load_exported` calls this.
  ExportedModule(std::string class_name, std::shared_ptr<detail::TrainMode> mode,
                 std::unique_ptr<State> state);
  ExportedModule(const ExportedModule&) = delete;
  ExportedModule& operator=(const ExportedModule&) = delete;
  ~ExportedModule() override;

  /// Runs the program. Arguments come in Python's order or from `named`, and nest as they do there.
  /// Those that were exported by name have to come from `named`. One vector may also hold all
  /// tensors, in the order of `input_names()`. An argument that the export fixed, such as a flag,
  /// may be left out.
  ///
  /// Returns the results in the order of `output_names()`, with an undefined tensor for None and a
  /// tensor without dimensions for a number. For an argument or a size that the file does not
  /// allow, this throws before anything has run.
  template <class... Args>
  [[gnu::noinline]] std::vector<at::Tensor> forward(Args... args) {
    return run(detail::all_given(args...));
  }

  /// Returns the names of the tensors among the inputs, such as "ids" or "batch.mask".
  std::vector<std::string> input_names() const;
  /// Returns their dtypes at the export.
  std::vector<at::ScalarType> input_dtypes() const;
  /// Returns the names of the results, such as "output", "output.0" or "output.logits".
  std::vector<std::string> output_names() const;

  /// Reads the tensors with which the model was exported, in the order of `input_names()`. Throws
  /// if the file has none, or is gone.
  std::vector<at::Tensor> sample_inputs() const;
  /// Returns the integer arguments that may vary, with the values that they had at the export.
  std::vector<Named<int64_t>> sample_integers() const;

  /// Returns lazy tensors to trace with, in the order of `input_names()`. A size that may vary is a
  /// named dimension with the file's range, and is called after its first use, as "ids_1" is after
  /// axis 1 of "ids". `largest` ends ranges early. Where neither it nor the file ends a range, that
  /// goes up to 64 or to the sample's size, whichever is larger.
  std::vector<at::Tensor> lazy_inputs(const DimValues& largest = {}) const;

 private:
  std::vector<at::Tensor> run(std::span<const detail::Given> arguments);

  std::unique_ptr<State> state_;
};

/// Opens a .pt2 file that torch.export.save wrote, with its weights on the CPU. Nothing in the file
/// is run as code. Inside `defer` the weights stay in the file, until `materialize` or
/// `load_weights` asks for them. Throws for a damaged file, and names all unknown ops together.
BLOCKGRAPH_API std::shared_ptr<ExportedModule> load_exported(const std::filesystem::path& file);

}  // namespace blockgraph
