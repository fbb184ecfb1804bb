#include "blockgraph/lazy/run/runner.h"

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/run/program.h"
#include "blockgraph/lazy/trace/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {

Runner::Runner(Graph graph)
    : graph_(std::move(graph)), data_(GraphAccess::data(graph_)), replay_(data_) {
  for (const Value& value : graph_.values()) {
    if (!value.producer() && value.role() != Role::kInput) sources_.push_back(value.id());
  }
}

void Runner::require_data(std::span<const at::Tensor> inputs) const {
  check_call(inputs);
  for (const ValueId id : sources_) fetch_source(data_[id]);
}

void Runner::check_call(std::span<const at::Tensor> inputs) const {
  if (data_.refusal) throw Error(*data_.refusal);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_lazy(inputs[i]))
      fail("replay: {} is lazy and has no data. Pass a real tensor.", data_[data_.inputs[i]].name);
  }
}

Around Runner::start_checkpointing() const {
  if (!data_.modes.grad || !at::GradMode::is_enabled()) return {};
  const std::scoped_lock lock(mutex_);
  if (!checkpointing_ || checkpointing_->first.has_changed()) {
    check_guessed_checkpoints(data_);
    checkpointing_.emplace(data_, Checkpointing(GraphAccess::share(graph_), all_nodes(data_)));
  }
  return checkpointing_->second.start();
}

std::vector<at::Tensor> Runner::operator()(std::span<const at::Tensor> inputs) const {
  check_call(inputs);
  return replay_(inputs, start_checkpointing());
}

std::vector<at::Tensor> conform_inputs(const GraphData& graph, std::span<const at::Tensor> inputs) {
  if (inputs.size() != graph.inputs.size())
    fail("replay: the graph takes {} inputs, but got {}.", graph.inputs.size(), inputs.size());
  std::vector<at::Tensor> conformed(inputs.begin(), inputs.end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueData& value = graph[graph.inputs[i]];
    const TensorType& type = value.type;
    if (!has_shape(inputs[i], type)) {
      fail("replay: {} is {}, but was {} when traced.", value.name,
           inputs[i].defined() ? TensorType::of(inputs[i]).to_string() : "undefined",
           type.to_string());
    }
    const size_t first = std::ranges::find(graph.inputs, graph.inputs[i]) - graph.inputs.begin();
    if (!inputs[first].is_same(inputs[i]))
      fail("replay: inputs {} and {} were one tensor when traced. Trace with two.", first, i);
    if (is_lazy(inputs[i]) || has_layout(inputs[i], type)) continue;
    if (!graph.writers[value.storage].empty() || extent_of(type) < bytes_of(type)) {
      fail("replay: {} has the strides [{}], but had [{}] when traced. Pass it with those.",
           value.name, fmt::join(inputs[i].strides(), ", "), fmt::join(type.strides, ", "));
    }
    conformed[i] =
        at::empty_strided(type.sizes, type.strides, inputs[i].options()).copy_(inputs[i]);
  }
  return conformed;
}

}  // namespace detail

Program::Program(const Graph& graph) : runner_(std::make_shared<detail::Runner>(graph)) {
  const detail::GraphData& data = detail::GraphAccess::data(graph);
  for (const ValueId id : runner_->sources()) {
    if (data[id].source.member == nullptr) continue;
    detail::fail("Program: {} is a member that forward replaces, which only its trace can follow.",
                 data.describe(id));
  }
}

std::vector<at::Tensor> Program::operator()(const std::vector<at::Tensor>& inputs) const {
  const detail::GraphData& data = detail::GraphAccess::data(runner_->graph());
  for (const ValueId id : runner_->sources()) {
    const at::Tensor tensor = data[id].source.get();
    const auto why =
        tensor.defined() ? detail::difference(TensorType::of(tensor), data[id].type) : std::nullopt;
    if (why)
      detail::fail("replay: {} has changed: {}. Trace again.", detail::name_of(data[id]), *why);
  }
  detail::Modes modes = detail::Modes::current();
  modes.autocast = data.modes.autocast;
  const detail::ModesGuard guard(modes);
  return (*runner_)(detail::conform_inputs(data, inputs));
}

}  // namespace blockgraph
