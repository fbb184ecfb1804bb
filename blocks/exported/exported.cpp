#include "blockgraph/blocks/exported.h"

#include <ATen/ops/scalar_tensor.h>

#include "blockgraph/blocks/exported/interpreter.h"
#include "blockgraph/blocks/exported/state.h"
#include "blockgraph/blocks/imported_access.h"
#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using ExportedInput = detail::Signature::Input;

/// The graph has the ops of the modules that were exported, so it would pass over any other.
void require_same_modules(const ExportedModule::State& state) {
  for (size_t index = 0; const auto& [path, parent, class_name, children] : state.calls.modules()) {
    const auto& [module, position] = state.children[index++];
    if (parent == detail::kNone) continue;
    const detail::ModuleDict& siblings = detail::children_of(*state.modules[parent]);
    if (position < siblings.size() && siblings[position].value() == module) continue;
    detail::fail(
        "{} has been replaced or removed, but an exported model runs the ops in its file. Change "
        "the model in Python, and export it again.",
        path);
  }
}

at::Tensor as_result(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  if (!value.isScalar()) return {};
  return at::scalar_tensor(value.toScalar(), value.toScalar().type());
}

}  // namespace

ExportedModule::ExportedModule(std::string class_name, std::shared_ptr<detail::TrainMode> mode,
                               std::unique_ptr<State> state)
    : ImportedModule(std::move(class_name), std::move(mode)), state_(std::move(state)) {}

ExportedModule::~ExportedModule() = default;

std::vector<at::Tensor> ExportedModule::run(std::span<const detail::Given> arguments) {
  using enum State::Feed::Kind;
  const State& state = *state_;
  require_same_modules(state);
  const std::vector<c10::IValue> bound =
      state.signature.bind(arguments, detail::ImportedAccess::converted_to(*this));
  const auto fetch = [&](const State::Feed& feed) -> c10::IValue {
    if (feed.kind == kArgument) return bound[feed.index];
    if (feed.kind == kConstant) return detail::ImportedAccess::constants(*this)[feed.index];
    Module& holder = *state.modules[feed.module];
    return (feed.kind == kParameter ? detail::parameters_of(holder)
                                    : detail::buffers_of(holder))[feed.index]
        .value();
  };
  std::vector<c10::IValue> inputs;
  inputs.reserve(state.routine.slots);
  for (const State::Feed& feed : state.feeds) inputs.push_back(fetch(feed));
  const auto first = std::ranges::find_if(bound, &c10::IValue::isTensor);
  const std::vector<c10::IValue> outputs =
      detail::interpret(state.routine, std::move(inputs), state.calls, state.modules,
                        first == bound.end() ? at::kCPU : first->toTensor().device());

  std::vector<at::Tensor> results;
  for (auto output = outputs.begin(); const std::optional<size_t> written : state.written_inputs) {
    at::Tensor tensor = as_result(*output++);
    if (!written) {
      results.push_back(std::move(tensor));
      continue;
    }
    const State::Feed& target = state.feeds[*written];
    const at::AutoGradMode mode(at::GradMode::is_enabled() && target.kind != kParameter);
    try {
      fetch(target).toTensor().copy_(tensor);
    } catch (const c10::Error& error) {
      if (is_lazy_mode()) throw;
      detail::fail("cannot write a buffer or an argument back: {}", detail::message_of(error));
    }
  }
  return results;
}

std::vector<std::string> ExportedModule::input_names() const {
  std::vector<std::string> names;
  for (const ExportedInput& input : state_->signature.inputs()) {
    if (input.kind == ExportedInput::Kind::kTensor) names.push_back(input.name);
  }
  return names;
}

std::vector<at::ScalarType> ExportedModule::input_dtypes() const {
  std::vector<at::ScalarType> dtypes;
  for (const ExportedInput& input : state_->signature.inputs()) {
    if (input.kind == ExportedInput::Kind::kTensor) dtypes.push_back(input.dtype);
  }
  return dtypes;
}

std::vector<std::string> ExportedModule::output_names() const { return state_->output_names; }

std::vector<at::Tensor> ExportedModule::sample_inputs() const {
  std::vector<at::Tensor> tensors;
  detail::with_file_errors("sample_inputs", state_->archive->path(), [&] {
    tensors = state_->archive->sample_tensors();
    if (tensors.size() != input_names().size())
      detail::fail("its sample inputs hold other tensors than its graph takes.");
  });
  return tensors;
}

std::vector<Named<int64_t>> ExportedModule::sample_integers() const {
  std::vector<Named<int64_t>> integers;
  for (const ExportedInput& input : state_->signature.inputs()) {
    if (input.kind == ExportedInput::Kind::kInteger)
      integers.push_back({input.name, input.extents[0].sample});
  }
  return integers;
}

std::vector<at::Tensor> ExportedModule::lazy_inputs(const DimValues& largest) const {
  const std::vector<at::Tensor> weights = parameters();
  try {
    return state_->signature.lazy_inputs(largest, weights.empty() ? at::kCPU : weights[0].device(),
                                         detail::ImportedAccess::converted_to(*this));
  } catch (const Error& error) {
    detail::fail("lazy_inputs: {}", detail::message_of(error));
  }
}

}  // namespace blockgraph
