#pragma once

#include "blockgraph/blocks/exported.h"
#include "blockgraph/blocks/exported/archive.h"
#include "blockgraph/blocks/exported/module_calls.h"
#include "blockgraph/blocks/exported/routine.h"
#include "blockgraph/blocks/exported/signature.h"

namespace blockgraph {

/// All that a loaded program needs in order to run. No call changes it.
struct ExportedModule::State {
  /// Where an input of the graph comes from. A parameter or a buffer is looked up for each call, so
  /// that the graph reads whatever is registered then.
  struct Feed {
    enum class Kind : uint8_t { kArgument, kParameter, kBuffer, kConstant };
    Kind kind = Kind::kArgument;
    /// The position among the signature's inputs, the root's constants or the module's tensors.
    size_t index = 0;
    int module = 0;
  };
  /// A module below the root, which has to stay where it was registered.
  struct Child {
    std::shared_ptr<torch::nn::Module> module;
    size_t position = 0;
  };

  std::shared_ptr<const detail::ExportedArchive> archive;
  detail::Signature signature;
  detail::ModuleCalls calls;
  detail::Routine routine;
  /// One for each input of the routine.
  std::vector<Feed> feeds;
  /// For each output of the routine: nothing if it is a result, or else the input that it is copied
  /// into. That is how a functional graph writes to a buffer or an argument.
  std::vector<std::optional<size_t>> written_inputs;
  std::vector<std::string> output_names;
  /// These two are parallel to `calls.modules()`. The root is no child.
  std::vector<torch::nn::Module*> modules;
  std::vector<Child> children;
};

namespace detail {

/// Calls `action`. Any error from it comes out as "OPERATION: FILE: CAUSE".
void with_file_errors(std::string_view operation, const std::filesystem::path& file,
                      c10::function_ref<void()> action);

}  // namespace detail
}  // namespace blockgraph
