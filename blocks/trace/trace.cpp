#include "blockgraph/blocks/trace/trace.h"

#include <torch/nn/module.h>

#include <algorithm>
#include <atomic>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/members/module_regions.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/trace/outside_state.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

[[noreturn]] void refuse_replay(std::string_view cause) {
  fail("replay: {}. {}", cause, kTraceAgain);
}

template <class... Args>
Mismatch refuse(fmt::format_string<Args...> format, Args&&... args) {
  return {false, fmt::format(format, std::forward<Args>(args)...)};
}

Mismatch tolerable() { return {true, {}}; }

std::optional<Mismatch> check_shape(const at::Tensor& tensor, const TensorType& type,
                                    std::string_view name) {
  if (has_shape(tensor, type)) return std::nullopt;
  return refuse("{} is {}, but was {} when traced", name, TensorType::of(tensor).to_string(),
                type.to_string());
}

/// The first entry of either list that the other does not have in the same place.
std::optional<std::string> first_difference(auto&& now, auto&& traced, auto name) {
  const auto [a, b] = std::ranges::mismatch(now, traced, {}, name, name);
  if (a != now.end()) return std::invoke(name, *a);
  if (b != traced.end()) return std::invoke(name, *b);
  return std::nullopt;
}

}  // namespace

std::optional<std::string> allow_tolerable(const std::optional<Mismatch>& mismatch) {
  if (!mismatch) return std::nullopt;
  if (!mismatch->tolerable) refuse_replay(mismatch->cause);
  return mismatch->changed_module;
}

Trace::Trace(const Block& root, const Invocation& call, const TraceOptions& options)
    : tree_(Tree::of(root)),
      revision_(tree_.revision),
      any_device_(options.device.has_value()),
      named_(options.named),
      types_(call.types),
      names_(call.arguments.names),
      constants_(call.arguments.constants),
      recording_(record_call(call, options)),
      capture_(recording_.capture),
      data_(recording_.data()),
      runner_(capture_.graph),
      uses_offsets_(data_.uses_offsets()) {}

Recording Trace::record_call(const Invocation& call, TraceOptions options) {
  for (const BlockData& block : tree_.blocks) {
    if (block.type == BlockType::kModule)
      training_.emplace_back(&block, block.module->is_training());
  }
  ModelView model = tree_.view("trace");
  if (options.watch_gradients) add_gradients(model.registered, model.regions);
  blind_ = model.blindness.has_value();
  if (static std::atomic_flag warned; blind_ && !warned.test_and_set()) {
    log(LogLevel::kWarnings,
        "trace: {}, so what forward keeps in members cannot all be seen. A trace may therefore "
        "count as a call, and calling one runs forward.",
        *model.blindness);
  }
  options.others_wait = [this] { return tree_.gate->has_waiting_calls(); };
  return record(std::move(model), call, options, /*keeps_results=*/options.counts_as_call, [&] {
    // A mode that forward itself sets is one of its changes to the members.
    std::erase_if(training_, [](const auto& entry) {
      return entry.first->module->is_training() != entry.second;
    });
  });
}

std::optional<std::string> Trace::why_single_use() const {
  if (capture_.unrepeatable) return "forward " + *capture_.unrepeatable;
  for (const Constant& constant : constants_) {
    if (constant.value.has_value()) continue;
    return fmt::format("{} has neither operator== nor a specialisation of blockgraph::Flatten",
                       constant.name);
  }
  return std::nullopt;
}

std::string Trace::path_of(int module) const {
  const BlockLabel& label = *tree_.modules.labels[module];
  return display_path(label.path, label.class_name);
}

TensorType Trace::expected_type(const at::Tensor& tensor, ValueId value) const {
  TensorType type = data_[value].type;
  if (any_device_) type.device = tensor.device();
  return type;
}

std::optional<Mismatch> Trace::check(const Invocation& call) const {
  auto of_arguments = check_arguments(call.arguments);
  if (of_arguments && !of_arguments->tolerable) return of_arguments;
  if (auto mismatch = check_model()) return mismatch;
  return of_arguments ? of_arguments : check_details(call);
}

std::optional<Mismatch> Trace::check_arguments(const Leaves& arguments) const {
  for (size_t i = 0; i < std::min(constants_.size(), arguments.constants.size()); ++i) {
    const Constant& traced = constants_[i];
    const Constant& now = arguments.constants[i];
    if (now.name != traced.name) break;
    if (named_ && named_->is_named(now.name)) continue;
    if (traced.is_same(now) || !traced.value.has_value() || !now.value.has_value()) continue;
    const std::string text = now.text(now.value);
    if (text.empty()) return refuse("{} is not what it was when traced", now.name);
    return refuse("{} is {}, but was {} when traced", now.name, text, traced.text(traced.value));
  }
  auto name = first_difference(arguments.names, names_, std::identity());
  // A pointer is a constant if it is null, and otherwise cannot be compared.
  const auto is_unknown = [](const Constant& constant) { return !constant.value.has_value(); };
  const bool comparable = std::ranges::none_of(arguments.constants, is_unknown) &&
                          std::ranges::none_of(constants_, is_unknown);
  if (!name && (comparable || arguments.constants.size() != constants_.size()))
    name = first_difference(arguments.constants, constants_, &Constant::name);
  if (name) return refuse("the arguments differ from the traced ones at {}", *name);
  for (size_t i = 0; i < names_.size(); ++i) {
    if (auto mismatch = check_input(arguments, i)) return mismatch;
  }
  if (named_ && named_->point_of(arguments) != largest_point(named_->dims())) return tolerable();
  if (comparable) return std::nullopt;
  return Mismatch{true, "an argument cannot be compared with the traced one"};
}

std::optional<Mismatch> Trace::check_input(const Leaves& arguments, size_t position) const {
  const at::Tensor& tensor = arguments.tensors[position];
  TensorType type = expected_type(tensor, data_.inputs[position]);
  if (!named_) return check_shape(tensor, type, names_[position]);
  type.expressions.resize(type.sizes.size());
  for (const NamedDims::Use& use : named_->sizes()) {
    if (use.tensor != position) continue;
    type.expressions[use.axis] = named_->dims()[use.dim].name();
    if (tensor.dim() == std::ssize(type.sizes)) type.sizes[use.axis] = tensor.sizes()[use.axis];
  }
  return check_shape(tensor, type, names_[position]);
}

std::optional<Mismatch> Trace::check_model() const {
  for (const auto& [block, training] : training_) {
    if (block->module->is_training() == training) continue;
    return refuse("{} is in {} mode, but was traced in {} mode", display_path(*block->scope),
                  training ? "eval" : "train", training ? "train" : "eval");
  }
  if (tree_.revision != revision_)
    return refuse("a lazy origin builder has been set since the trace");
  // A forward that assigns to its members is expected to find them changed.
  const bool stateful = capture_.unrepeatable || !capture_.assignments.empty();
  if (const Region* changed = capture_.members.find_change()) {
    if (changed->gradient) return tolerable();
    if (stateful) return Mismatch{true, {}, path_of(changed->owner)};
    return refuse("a member of {} has changed since the trace, and forward may depend on it",
                  path_of(changed->owner));
  }
  // What a member points to may be shared, and change for reasons that do not concern forward.
  if (const auto owner = capture_.members.pointees().find_change())
    return Mismatch{true, {}, path_of(*owner)};

  bool same = std::ranges::none_of(capture_.unread, &UnreadTensor::has_changed);
  for (const ValueId id : runner_.sources()) {
    const ValueData& value = data_[id];
    const at::Tensor tensor = value.source.get();
    if (!tensor.defined() && data_.refusal) continue;
    if (capture_.unrepeatable && (!tensor.defined() || !has_shape(tensor, value.type)))
      return Mismatch{true, {}, path_of(0)};
    if (!tensor.defined())
      return refuse("{} that forward read has been replaced or destroyed", name_of(value));
    if (!has_type(tensor, value.type)) {
      const TensorType type = expected_type(tensor, id);
      if (auto mismatch = check_shape(tensor, type, name_of(value))) return mismatch;
      same &= !value.source.live || has_type(tensor, type);
    }
    same &=
        !uses_offsets_ || !tensor.has_storage() || tensor.storage_offset() == value.storage_offset;
  }
  return same ? std::nullopt : std::optional(tolerable());
}

void Trace::require_written_state() const {
  if (runner_.written_sources().empty()) return;
  if (const auto module = allow_tolerable(check_model())) {
    refuse_replay(
        fmt::format("a member of {} has changed since the trace, and forward writes to {}", *module,
                    name_of(data_[runner_.written_sources().front()])));
  }
}

std::optional<NodeId> Trace::draw_in_training() const {
  std::unordered_map<std::string_view, bool> modes;
  for (const auto& [block, training] : training_) modes[block->scope->path()] = training;
  for (uint32_t n = 0; n < data_.nodes.size(); ++n) {
    const NodeData& node = data_.nodes[n];
    if (!node.draws()) continue;
    const Scope* scope = node.site.scope.get();
    while (scope != nullptr && !modes.contains(scope->path())) scope = scope->previous().get();
    if (scope != nullptr && modes[scope->path()]) return NodeId{n};
  }
  return std::nullopt;
}

std::optional<std::string> Trace::module_in_training() const {
  std::unordered_set<std::string_view> ran;
  for (const NodeData& node : data_.nodes) ran.insert(node.site.scope->path());
  for (const auto& [block, training] : training_) {
    if (training && ran.contains(block->scope->path())) return display_path(*block->scope);
  }
  return std::nullopt;
}

std::optional<Mismatch> Trace::check_details(const Invocation& call) const {
  bool same =
      Modes::current() == data_.modes && (call.types == types_ || !recording_.shape.arguments);
  same &= std::ranges::equal(constants_, call.arguments.constants, &Constant::is_same);
  // Forward can tell whether it got one tensor twice.
  std::unordered_map<const at::TensorImpl*, ValueId> values;
  std::unordered_map<ValueId, const at::TensorImpl*> tensors;
  for (size_t i = 0; i < names_.size() && same; ++i) {
    const at::Tensor& tensor = call.arguments.tensors[i];
    const ValueId id = data_.inputs[i];
    same &= has_type(tensor, expected_type(tensor, id));
    same &= !uses_offsets_ || !tensor.has_storage() ||
            tensor.storage_offset() == data_[id].storage_offset;
    if (names_.size() == 1) break;
    const at::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    same &= values.emplace(impl, id).first->second == id &&
            tensors.emplace(id, impl).first->second == impl;
  }
  return same ? std::nullopt : std::optional(tolerable());
}

Outcome Trace::replay(const Invocation& call, const Runner& runner) const {
  return settle(runner(call.arguments.tensors));
}

Outcome Trace::settle(std::vector<at::Tensor> outputs) const {
  for (const auto& [member, output] : capture_.assignments)
    *member = output ? outputs[*output] : at::Tensor();
  for (const Survivor& survivor : capture_.survivors) fill(survivor, outputs[survivor.output]);
  Outcome outcome = recording_.shape;
  outcome.extras.assign(outputs.begin() + std::ssize(data_.outputs), outputs.end());
  outcome.tensors = std::move(outputs);
  outcome.tensors.resize(recording_.results);
  return outcome;
}

}  // namespace blockgraph::detail
