#include "blockgraph/blocks/trace.h"

#include <torch/nn/module.h>

#include <algorithm>

#include "blockgraph/blocks/reflection.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/trace/lazy_tensor.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

[[noreturn]] void refuse_replay(std::string_view cause) {
  fail("replay: {}. Trace again, or call the wrapped module, which does so by itself.", cause);
}

template <class... Args>
Mismatch refuse(fmt::format_string<Args...> format, Args&&... args) {
  return {false, fmt::format(format, std::forward<Args>(args)...)};
}

Mismatch incidental() { return {true, {}}; }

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

std::optional<std::string> allow_incidental(const std::optional<Mismatch>& mismatch) {
  if (!mismatch) return std::nullopt;
  if (!mismatch->incidental) refuse_replay(mismatch->cause);
  return mismatch->changed_module;
}

Trace::Trace(const Block& root, const Invocation& call, const TraceOptions& options)
    : tree_(Tree::of(root)),
      revision_(tree_.revision),
      any_device_(options.device.has_value()),
      types_(call.types),
      names_(call.arguments.names),
      constants_(call.arguments.constants),
      capture_(record(call, options)),
      data_(GraphAccess::data(capture_.graph)),
      runner_(capture_.graph),
      uses_offsets_(data_.uses_offsets()) {}

Capture Trace::record(const Invocation& call, const TraceOptions& options) {
  if (is_lazy_mode()) fail("trace: this thread is already tracing. Call forward itself here.");
  const std::scoped_lock lock(tree_.tracing);
  for (const BlockData& block : tree_.blocks) {
    if (block.type == BlockType::kModule)
      training_.emplace_back(&block, block.module->is_training());
  }
  ModelView model = tree_.view("trace");
  model.outer = current_scope();
  if (options.watch_gradients) add_gradients(model.registered, model.regions);
  return capture(
      std::move(model), call.arguments.tensors, names_,
      [&](std::vector<at::Tensor> lazy, std::vector<std::string>& output_names) {
        shape_ = call.run(std::move(lazy));
        for (std::string& name : std::exchange(shape_.names, {}))
          output_names.push_back(name.find('.') != name.npos ? std::move(name) : "");
        results_ = shape_.tensors.size();
        // A mode that forward itself sets is one of its assignments.
        std::erase_if(training_, [](const auto& entry) {
          return entry.first->module->is_training() != entry.second;
        });
        return std::exchange(shape_.tensors, {});
      },
      options);
}

bool Trace::is_reusable() const {
  return !capture_.changed_state &&
         std::ranges::all_of(constants_, [](const Constant& c) { return c.value.has_value(); });
}

std::optional<std::string> Trace::why_short_lived() const {
  if (const auto changed = changed_module())
    return fmt::format("forward changes a member of {} that is no tensor", *changed);
  for (const Constant& constant : constants_) {
    if (constant.value.has_value()) continue;
    return fmt::format("{} has neither operator== nor a specialisation of blockgraph::Flatten",
                       constant.name);
  }
  return std::nullopt;
}

std::optional<std::string> Trace::changed_module() const {
  const Assignments& assignments = capture_.assignments;
  if (!assignments.plain.empty()) return path_of(assignments.plain[0].owner);
  if (!assignments.lists.empty()) return path_of(assignments.lists[0].owner);
  return capture_.changed_state;
}

void Trace::warn_of_lasting_change() const {
  if (!capture_.changed_state) return;
  log(LogLevel::kWarnings,
      "trace: forward changed a container, a shared object or a static of {}, which tracing cannot "
      "put back",
      *capture_.changed_state);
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
  if (auto mismatch = check_arguments(call.arguments)) return mismatch;
  if (auto mismatch = check_model()) return mismatch;
  return check_details(call);
}

std::optional<Mismatch> Trace::check_arguments(const Leaves& arguments) const {
  for (size_t i = 0; i < std::min(constants_.size(), arguments.constants.size()); ++i) {
    const Constant& traced = constants_[i];
    const Constant& now = arguments.constants[i];
    if (now.name != traced.name) break;
    if (traced.is_same(now) || !traced.value.has_value() || !now.value.has_value()) continue;
    const std::string text = now.text(now.value);
    if (text.empty()) return refuse("{} is not what it was when traced", now.name);
    return refuse("{} is {}, but was {} when traced", now.name, text, traced.text(traced.value));
  }
  auto name = first_difference(arguments.names, names_, std::identity());
  if (!name) name = first_difference(arguments.constants, constants_, &Constant::name);
  if (name) return refuse("the arguments differ from the traced ones at {}", *name);
  for (size_t i = 0; i < names_.size(); ++i) {
    if (auto mismatch = check_shape(
            arguments.tensors[i], expected_type(arguments.tensors[i], data_.inputs[i]), names_[i]))
      return mismatch;
  }
  return std::nullopt;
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
  const bool stateful = capture_.changed_state || !capture_.assignments.empty();
  if (const Region* changed = capture_.members.find_change()) {
    if (changed->gradient) return incidental();
    if (stateful) return Mismatch{true, {}, path_of(changed->owner)};
    return refuse("a member of {} has changed since the trace, and forward may depend on it",
                  path_of(changed->owner));
  }
  if (capture_.changed_state && replayed_) return Mismatch{true, {}, capture_.changed_state};
  // What a member points to may be shared, and change for reasons that do not concern forward.
  if (const auto owner = capture_.members.pointees().find_change())
    return Mismatch{true, {}, path_of(*owner)};

  bool same = std::ranges::none_of(capture_.unread, &UnreadTensor::has_changed);
  for (const ValueId id : runner_.sources()) {
    const ValueData& value = data_[id];
    const at::Tensor tensor = value.source.get();
    if (!tensor.defined() && data_.refusal) continue;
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
  return same ? std::nullopt : std::optional(incidental());
}

void Trace::require_written_state() const {
  if (runner_.written_sources().empty()) return;
  if (const auto module = allow_incidental(check_model())) {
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
    // A custom op counts as random without being so.
    if (!node.random || !node.name().starts_with("aten::")) continue;
    const Scope* scope = node.site.scope.get();
    while (scope != nullptr && !modes.contains(scope->path())) scope = scope->previous().get();
    if (scope != nullptr && modes[scope->path()]) return NodeId{n};
  }
  return std::nullopt;
}

std::optional<Mismatch> Trace::check_details(const Invocation& call) const {
  bool same = Modes::current() == data_.modes && (call.types == types_ || !shape_.arguments);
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
  return same ? std::nullopt : std::optional(incidental());
}

bool Trace::passes_guards(const Invocation& call) const {
  try {
    runner_.replay().check_guards(call.arguments.tensors);
  } catch (const GuardMiss&) {
    return false;
  }
  return true;
}

Outcome Trace::replay(const Invocation& call, const Runner& runner) const {
  std::vector<at::Tensor> outputs = runner(call.arguments.tensors);
  if (capture_.changed_state) replayed_ = true;
  capture_.assignments.apply(outputs);
  return outcome_of(std::move(outputs));
}

Outcome Trace::outcome_of(std::vector<at::Tensor> outputs) const {
  Outcome outcome = shape_;
  outcome.extras.assign(outputs.begin() + std::ssize(data_.outputs), outputs.end());
  outcome.tensors = std::move(outputs);
  outcome.tensors.resize(results_);
  return outcome;
}

}  // namespace blockgraph::detail
