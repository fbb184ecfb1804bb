// Registering hooks on blocks. lazy/hooks/ runs them.

#include "blockgraph/blocks/imported.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {

void Tree::change_hooks(int block, c10::function_ref<void(BlockHooks&)> change) {
  const std::scoped_lock lock(hooks_mutex_);
  BlockHooks& hooks = blocks[block].identity->hooks;
  const bool had_none = hooks.empty();
  change(hooks);
  hooked_modules_ += int{had_none} - int{hooks.empty()};
  hook_table_.reset();
}

std::vector<std::optional<at::ScalarType>> Tree::mixed_precisions() const {
  const auto of_root = configs_->front().precision();
  std::vector<std::optional<at::ScalarType>> all;
  const auto differs = [&](const BlockConfig& config) {
    return config.precision() && config.precision() != of_root;
  };
  if (std::ranges::none_of(*configs_, differs)) return all;
  for (const LabelPtr& label : modules.labels) {
    const int parent = modules.outline.blocks[all.size()].parent;
    all.push_back(label->config->precision() || parent == kNone ? label->config->precision()
                                                                : all[parent]);
  }
  if (std::ranges::count(all, of_root) == std::ssize(all)) all.clear();
  return all;
}

std::shared_ptr<const HookTable> Tree::hooks() const {
  auto precisions = mixed_precisions();
  if (hooked_modules_ == 0 && precisions.empty()) return nullptr;
  const std::scoped_lock lock(hooks_mutex_);
  if (hook_table_ && hook_table_->precisions == precisions) return hook_table_;
  auto table = std::make_shared<HookTable>();
  table->precisions = precisions;
  table->acting_before = {0};
  for (const BlockData& block : blocks) {
    if (block.type != BlockType::kModule) continue;
    const BlockHooks& hooks = table->hooks.emplace_back(block.identity->hooks);
    const int parent = modules.outline.blocks[block.outline].parent;
    const bool changes =
        !precisions.empty() && parent != kNone && precisions[parent] != precisions[block.outline];
    table->acting_before.push_back(table->acting_before.back() + int{changes || !hooks.empty()});
    const bool is_users = modules.outline.blocks[block.outline].kind == Outline::Kind::kUser;
    table->members.push_back(is_users ? own_words(block.module) : std::vector<std::span<Word>>());
    table->blocks.try_emplace(block.identity->config.get(), block.outline);
  }
  return hook_table_ = std::move(table);
}

std::map<std::string, std::string> Tree::attachments() const {
  std::map<std::string, std::string> all;
  const auto add = [&](const Scope& scope, std::string_view word) {
    std::string& text = all[scope.path()];
    if (!text.ends_with(word)) text += fmt::format("{}{}", text.empty() ? "" : ", ", word);
  };
  const std::scoped_lock lock(hooks_mutex_);
  for (const BlockData& block : blocks) {
    if (const auto precision = block.identity->config->precision())
      add(*block.scope, precision_name(*precision));
    if (!block.identity->hooks.empty()) add(*block.scope, "hooked");
    if (block.identity->builder) add(*block.scope->previous(), "parametrized");
  }
  return all;
}

}  // namespace detail

using detail::Tree;

HookHandle Block::add_hook(ForwardHook hook, bool is_before) const {
  const char* operation = is_before ? "register_forward_pre_hook" : "register_forward_hook";
  const detail::BlockData& data = tree_->blocks[Tree::index_of(*this)];
  const detail::Outline& outline = tree_->modules.outline;
  const detail::Outline::Block& own = outline.blocks[data.outline];
  const std::string name = detail::display_path(*scope());
  if (!hook) detail::fail("{}: the hook for {} is empty.", operation, name);
  if (data.type != BlockType::kModule) {
    detail::fail("{}: {} is a tensor, and only a module is called. Use set_lazy_origin_builder.",
                 operation, name);
  }
  if (own.kind == detail::Outline::Kind::kContainer)
    detail::fail("{}: {} has no forward. Hook each of its children().", operation, name);
  if (own.parent != detail::kNone && data.module->as<ImportedModule>() != nullptr &&
      (class_name() == "Module" || class_name() == "ModuleList")) {
    detail::fail(
        "{}: the model's file names no call of {}, so its hooks would never run. Hook a block "
        "around it, or its children.",
        operation, name);
  }
  if (outline.classes[own.classes.front()] == "torch::nn::IdentityImpl") {
    detail::fail(
        "{}: {} runs no op, so its calls cannot be seen. Hook the block before or after it.",
        operation, name);
  }
  if (own.parent != detail::kNone && outline.classes[outline.blocks[own.parent].classes.front()] ==
                                         "torch::nn::MultiheadAttentionImpl") {
    detail::fail(
        "{}: attention reads the weights of {} and never calls it. Hook the attention, or give the "
        "weight a builder.",
        operation, name);
  }

  // The tree owns the hook, which therefore must not own the tree.
  const std::weak_ptr<Tree> tree = tree_;
  const auto kept = std::make_shared<const detail::Hook>(
      [tree, id = id_, hook = std::move(hook)](const detail::HookFacts& facts, at::Tensor tensor) {
        return hook({{tree.lock(), id}, facts}, std::move(tensor));
      });
  const auto list = is_before ? &detail::BlockHooks::before : &detail::BlockHooks::after;
  tree_->change_hooks(Tree::index_of(*this),
                      [&](detail::BlockHooks& hooks) { (hooks.*list).push_back(kept); });
  return HookHandle([tree, id = id_, list, weak = std::weak_ptr(kept)] {
    const Block block(tree.lock(), id);
    if (!block.tree_) return;
    block.tree_->change_hooks(Tree::index_of(block), [&](detail::BlockHooks& hooks) {
      std::erase(hooks.*list, weak.lock());
    });
  });
}

HookHandle Block::register_forward_hook(ForwardHook hook) const {
  return add_hook(std::move(hook), /*is_before=*/false);
}

HookHandle Block::register_forward_pre_hook(ForwardHook hook) const {
  return add_hook(std::move(hook), /*is_before=*/true);
}

int HookCall::number() const { return facts_.number; }
size_t HookCall::index() const { return facts_.index; }

std::span<const at::Tensor> HookCall::inputs() const {
  if (facts_.has_lost_inputs) {
    detail::fail(
        "an op has overwritten an input of {} since its first output. Clone the inputs when the "
        "hook gets that one.",
        detail::display_path(*block_.scope()));
  }
  return facts_.inputs;
}

}  // namespace blockgraph
