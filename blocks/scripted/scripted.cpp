#include "blockgraph/blocks/scripted.h"

#include <torch/csrc/jit/api/module.h>

#include <mutex>

#include "blockgraph/blocks/exported/cursor.h"
#include "blockgraph/blocks/scripted/attribute_watch.h"
#include "blockgraph/blocks/scripted/marked_code.h"
#include "blockgraph/blocks/scripted/script_values.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {

using ScriptObject = c10::intrusive_ptr<c10::ivalue::Object>;

/// The module that stands for one of TorchScript's.
struct ScriptTwin {
  torch::nn::Module* module = nullptr;
  /// Keeps any but the root alive.
  std::shared_ptr<torch::nn::Module> child;
  ScriptObject script;
  std::string path;
};
using ScriptTwins = std::unordered_map<const c10::ivalue::Object*, ScriptTwin>;

namespace {

/// The mode of one module. Scripted code reads it from the attribute `training`, while traced or
/// frozen code has it among the arguments of its ops. One model may have both kinds.
class AttributeMode : public TrainMode {
 public:
  /// `fixed` is null for a model without forward. `is_read` says whether any code reads an
  /// attribute.
  AttributeMode(ScriptObject module, std::shared_ptr<FixedMode> fixed, bool is_read)
      : module_(std::move(module)),
        slot_(module_->type()->findAttributeSlot("training")),
        fixed_(std::move(fixed)),
        is_fixed_(fixed_ && !is_read && fixed_->matters()) {}

  void set(bool training) override {
    if (is_fixed_ || (fixed_ && !training && fixed_->updates_statistics())) fixed_->set(training);
    if (slot_) module_->setSlot(*slot_, training);
  }
  bool get() const override {
    return is_fixed_ ? fixed_->get() : slot_ && module_->getSlot(*slot_).toBool();
  }

 private:
  ScriptObject module_;
  std::optional<size_t> slot_;
  std::shared_ptr<FixedMode> fixed_;
  bool is_fixed_;
};

std::string class_of(const ScriptObject& module) {
  return module->type()->name().value_or(c10::QualifiedName("Module")).name();
}

/// Follows one run of a method.
class ScriptRun : public ScriptListener {
 public:
  ScriptRun(const ScriptTwins& twins, const ScriptTwin& root)
      : twins_(twins), cursor_(*root.module), open_{&root} {}

  void enter(const c10::ivalue::Object& module) override {
    // A module that is made as the code runs has no block, so its ops are its caller's.
    const auto known = twins_.find(&module);
    open_.push_back(known == twins_.end() ? open_.back() : &known->second);
    cursor_.enter(*open_.back()->module);
  }

  void leave() override {
    open_.pop_back();
    cursor_.leave();
  }

  void arrive(const SourceLocation* line, bool only_sizes) override {
    line_ = line;
    cursor_.move_to(line);
    unwatched_.reset();
    if (only_sizes) unwatched_.emplace();
  }

  std::string describe_position() const {
    return display_path(open_.back()->path, open_.back()->module->name()) +
           (line_ == nullptr ? "" : " (" + short_location(*line_) + ")");
  }

 private:
  const ScriptTwins& twins_;
  Cursor cursor_;
  std::vector<const ScriptTwin*> open_;
  const SourceLocation* line_ = nullptr;
  std::optional<RealOps> unwatched_;
};

}  // namespace
}  // namespace detail

struct ScriptedModule::State {
  explicit State(const torch::jit::Module& module) : script(module._ivalue()) {
    if (script->type()->findMethod("forward") == nullptr) return;
    const detail::MarkedCode& forward = code_of("forward");
    reads_mode = forward.reads_train_mode();
    fixed_mode = std::make_shared<detail::FixedMode>(
        "traced or frozen", detail::AttributeMode(script, nullptr, reads_mode).get());
    forward.show_ops(*fixed_mode);
  }

  std::shared_ptr<detail::TrainMode> mode_of(const detail::ScriptObject& module) const {
    return std::make_shared<detail::AttributeMode>(module, fixed_mode, reads_mode);
  }

  const detail::MarkedCode& code_of(const std::string& method) {
    const std::scoped_lock lock(mutex);
    if (const auto known = codes.find(method); known != codes.end()) return known->second;
    torch::jit::Function* function = script->type()->findMethod(method);
    if (function == nullptr) detail::fail("{} has no method {}.", detail::class_of(script), method);
    return codes.try_emplace(method, *function).first->second;
  }

  /// Registers in `twin` all that its TorchScript module has.
  void fill(const detail::ScriptTwin& twin) {
    const c10::ClassType& type = *twin.script->type();
    for (size_t slot = 0; const c10::IValue& value : twin.script->slots()) {
      const std::string& name = type.getAttributeName(slot);
      if (value.isTensor() && type.is_parameter(slot)) {
        detail::parameters_of(*twin.module).insert(name, value.toTensor());
      } else if (value.isTensor() && type.is_buffer(slot)) {
        detail::buffers_of(*twin.module).insert(name, value.toTensor());
      } else if (value.isModule()) {
        const auto [child, is_new] = twins.try_emplace(value.toObject().get());
        detail::ScriptTwin& below = child->second;
        if (is_new) {
          const auto module = std::make_shared<ImportedModule>(detail::class_of(value.toObject()),
                                                               mode_of(value.toObject()));
          below = {module.get(), module, value.toObject(), detail::join_path(twin.path, name)};
          fill(below);
        }
        registered.emplace_back(&twin, detail::children_of(*twin.module).size(), &below);
        twin.module->register_module(name, below.child);
      }
      ++slot;
    }
  }

  /// The code calls TorchScript's own modules, so it would pass over any other.
  void require_same_modules() const {
    for (const auto& [parent, position, child] : registered) {
      const detail::ModuleDict& siblings = detail::children_of(*parent->module);
      if (position < siblings.size() && siblings[position].value() == child->child) continue;
      detail::fail(
          "{} has been replaced or removed, but TorchScript runs the modules in its file. Change "
          "the model in Python, and save it again.",
          child->path);
    }
  }

  /// Follows assignments to the attributes that are parameters and buffers.
  void refresh() const {
    // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): each is handled by itself.
    for (const auto& [object, twin] : twins) {
      for (detail::TensorDict* registry :
           {&detail::parameters_of(*twin.module), &detail::buffers_of(*twin.module)}) {
        for (auto& item : *registry) {
          const auto slot = object->type()->findAttributeSlot(item.key());
          if (!slot || !object->getSlot(*slot).isTensor()) continue;
          const at::Tensor& now = object->getSlot(*slot).toTensor();
          if (!now.is_same(item.value())) item.value() = now;
        }
      }
    }
  }

  detail::ScriptObject script;
  bool reads_mode = true;
  /// What forward's ops show of the mode. It is null if there is no forward.
  std::shared_ptr<detail::FixedMode> fixed_mode;
  detail::ScriptTwins twins;
  /// Each module below the root, after its parent and its position among that one's children.
  std::vector<std::tuple<const detail::ScriptTwin*, size_t, const detail::ScriptTwin*>> registered;
  std::mutex mutex;
  std::map<std::string, detail::MarkedCode> codes;
};

ScriptedModule::ScriptedModule(const torch::jit::Module& script)
    : ScriptedModule(script, std::make_unique<State>(script)) {}

ScriptedModule::ScriptedModule(const torch::jit::Module& script, std::unique_ptr<State> state)
    : ImportedModule(detail::class_of(script._ivalue()), state->mode_of(script._ivalue())),
      state_(std::move(state)) {
  state_->fill(state_->twins[state_->script.get()] = {this, nullptr, state_->script, ""});
}

ScriptedModule::~ScriptedModule() = default;

std::vector<at::Tensor> ScriptedModule::run(const std::string& method,
                                            std::span<const detail::Given> arguments) {
  const detail::MarkedCode& code = state_->code_of(method);
  const detail::ScriptObject& script = state_->script;
  state_->require_same_modules();
  if (method == "forward" && (!script->type()->getForwardHooks().empty() ||
                              !script->type()->getForwardPreHooks().empty())) {
    detail::fail(
        "{} has forward hooks from Python, which run only where another module calls it. In "
        "Python, script torch.nn.Sequential(model) in its place.",
        name());
  }
  std::vector<c10::IValue> stack =
      detail::script_arguments(script->type()->getMethod(method).getSchema(), script, arguments);
  std::optional<detail::AttributeWatch> watch;
  if (is_lazy_mode()) watch.emplace(script);
  {
    detail::ScriptRun run(state_->twins, state_->twins.at(script.get()));
    try {
      code.run(stack, run);
    } catch (const std::exception& error) {
      if (watch) watch->undo();
      std::throw_with_nested(
          Error(fmt::format("{}: {}", run.describe_position(), detail::message_of(error))));
    }
  }
  if (const auto changed = watch ? watch->undo() : std::nullopt) {
    detail::fail(
        "TorchScript's {} changes the attribute {}, which a graph cannot hold. Keep it in a buffer "
        "and write to that in place, or call net(...).",
        method, *changed);
  }
  if (!watch) state_->refresh();
  std::vector<at::Tensor> results;
  detail::add_script_results(stack.back(), results);
  return results;
}

}  // namespace blockgraph
