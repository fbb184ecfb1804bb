#include "blockgraph/blocks/cli/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/serialization/import.h>

#include "blockgraph/blocks/cli/input_specs.h"
#include "blockgraph/blocks/scripted.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::cli {
namespace {

std::shared_ptr<ImportedModule> open_model(const std::filesystem::path& file) {
  if (file.extension() == ".pt2") return load_exported(file);
  try {
    return std::make_shared<ScriptedModule>(torch::jit::load(file.string(), at::kCPU));
  } catch (const c10::Error& error) {
    throw Error(
        fmt::format("{}: this is not TorchScript, and the name of an exported program has to end "
                    "in .pt2. libtorch says: {:.200}",
                    file.string(), error.what_without_backtrace()));
  }
}

}  // namespace

Model::Model(const std::filesystem::path& file) : net_(open_model(file)) {}

const ExportedModule* Model::exported() const { return net_.origin().module->as<ExportedModule>(); }

Tensors Model::inputs(std::span<const std::string> specs) const {
  if (exported() == nullptr) {
    if (specs.empty()) throw Error("TorchScript has no sample inputs. Describe each with --input.");
    return tensors_for(specs, {});
  }
  if (specs.empty()) return exported()->sample_inputs();
  const std::vector<std::string> names = exported()->input_names();
  if (specs.size() != names.size()) {
    throw Error(fmt::format("the model takes {} tensors ({}). Describe each with --input.",
                            names.size(), fmt::join(names, ", ")));
  }
  return tensors_for(specs, exported()->input_dtypes());
}

Tensors Model::forward(ImportedModule& module, const Tensors& inputs) {
  if (auto* exported = module.as<ExportedModule>())
    return exported->forward(inputs, exported->sample_integers());
  return module.as<ScriptedModule>()->forward(inputs);
}

}  // namespace blockgraph::cli
