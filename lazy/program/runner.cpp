#include "blockgraph/lazy/program/runner.h"

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/program/program.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

/// The bytes of a storage that a value lies in.
struct Stretch {
  const ValueData* value;
  int64_t begin, end;
};

}  // namespace

Runner::Runner(Graph graph)
    : graph_(std::move(graph)), data_(GraphAccess::data(graph_)), replay_(data_) {
  has_answers_ = rests_on_values(data_);
  for (const Value& value : graph_.values()) {
    if (value.producer() || value.role() == Role::kInput) continue;
    sources_.push_back(value.id());
    const ValueData& source = data_[value.id()];
    if (!source.source.temporary && !data_.writers[source.storage].empty())
      written_sources_.push_back(value.id());
  }
}

void Runner::require_data(std::span<const at::Tensor> inputs) const {
  check_call(inputs);
  for (const ValueId id : sources_) fetch_source(data_[id]);
}

std::vector<at::Tensor> Runner::for_rehearsal(std::span<const at::Tensor> inputs) const {
  require_data(inputs);
  return conform_inputs(data_, inputs);
}

void Runner::check_call(std::span<const at::Tensor> inputs) const {
  if (data_.refusal) throw Error(*data_.refusal);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_lazy(inputs[i]))
      fail("graph: {} is lazy and has no data. Pass a real tensor.", data_[data_.inputs[i]].name);
  }
  // Edits, and the answers to reads, were worked out for the writes that the trace saw.
  if (data_.rewired || has_answers_) require_apart(inputs);
}

void Runner::require_apart(std::span<const at::Tensor> inputs) const {
  const auto for_each = [&](bool only_written, const auto& visit) {
    const auto offer = [&](const ValueData& value, const at::Tensor& tensor) {
      if (!tensor.has_storage() || value.source.temporary) return;
      const int64_t begin = tensor.storage_offset() * tensor.element_size();
      visit(storage_of(tensor), Stretch{&value, begin, begin + extent_of(value.type)});
    };
    for (size_t i = 0; i < inputs.size(); ++i) {
      const ValueData& input = data_[data_.inputs[i]];
      if (!only_written || !data_.writers[input.storage].empty()) offer(input, inputs[i]);
    }
    for (const ValueId id : only_written ? written_sources_ : sources_)
      offer(data_[id], data_[id].source.get());
  };
  std::unordered_multimap<const at::StorageImpl*, Stretch> written;
  for_each(true, [&](const at::StorageImpl* memory, Stretch stretch) {
    written.emplace(memory, stretch);
  });
  if (written.empty()) return;
  for_each(false, [&](const at::StorageImpl* memory, Stretch read) {
    for (auto [entry, end] = written.equal_range(memory); entry != end; ++entry) {
      const Stretch& write = entry->second;
      if (write.value->storage == read.value->storage || write.end <= read.begin ||
          read.end <= write.begin)
        continue;
      fail(
          "graph: {} writes to {}, which shares memory with {} in this call, and did not when "
          "traced. Pass a clone, or trace with these very tensors.",
          data_.describe(data_.writers[write.value->storage].front()), name_of(*write.value),
          name_of(*read.value));
    }
  });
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
    fail("graph: the graph takes {} inputs, but got {}.", graph.inputs.size(), inputs.size());
  std::vector<at::Tensor> conformed(inputs.begin(), inputs.end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueData& value = graph[graph.inputs[i]];
    const TensorType& type = value.type;
    if (!has_shape(inputs[i], type)) {
      fail("graph: {} is {}, but was {} when traced.{}", value.name,
           inputs[i].defined() ? TensorType::of(inputs[i]).to_string() : "undefined",
           type.to_string(),
           type.expressions.empty() ? ""
                                    : " A graph holds for one shape, which traced.at() chooses.");
    }
    const size_t first = std::ranges::find(graph.inputs, graph.inputs[i]) - graph.inputs.begin();
    if (!inputs[first].is_same(inputs[i]))
      fail("graph: inputs {} and {} were one tensor when traced. Trace with two separate tensors.",
           first, i);
    if (is_lazy(inputs[i]) || has_layout(inputs[i], type)) continue;
    if (!graph.writers[value.storage].empty() || extent_of(type) < bytes_of(type)) {
      fail(
          "graph: {} has the strides [{}], but had [{}] when traced. Pass it with the traced "
          "strides.",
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
  data.require_steady({"Program", "call the trace or the net, which run forward on every call"});
}

std::vector<at::Tensor> Program::operator()(const std::vector<at::Tensor>& inputs) const {
  const detail::GraphData& data = detail::GraphAccess::data(runner_->graph());
  for (const ValueId id : runner_->sources()) {
    const at::Tensor tensor = data[id].source.get();
    const auto why =
        tensor.defined() ? detail::difference(TensorType::of(tensor), data[id].type) : std::nullopt;
    if (why)
      detail::fail("graph: {} has changed: {}. Trace again.", detail::name_of(data[id]), *why);
  }
  detail::Modes modes = detail::Modes::current();
  modes.autocast = data.modes.autocast;
  const detail::ModesGuard guard(modes);
  const std::vector<at::Tensor> conformed = detail::conform_inputs(data, inputs);
  runner_->require_apart(inputs);
  return (*runner_)(conformed);
}

}  // namespace blockgraph
