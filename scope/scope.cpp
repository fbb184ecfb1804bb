#include "blockgraph/scope/scope.h"

#include "blockgraph/scope/root_scope.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

thread_local bool lazy = false;
thread_local detail::GuardListener* current_listener = nullptr;
thread_local ScopePtr current;

/// Returns the value of a setting in the nearest scope that sets it.
template <class T>
std::optional<T> nearest(const Scope* scope, std::optional<T> (BlockConfig::*setting)() const) {
  for (; scope != nullptr; scope = scope->previous().get()) {
    if (const std::optional<T> value = (scope->config().*setting)()) return value;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> Scope::stage_id() const { return nearest<int>(this, &BlockConfig::stage_id); }

bool Scope::activation_checkpointing() const {
  return nearest<bool>(this, &BlockConfig::activation_checkpointing).value_or(false);
}

bool Scope::sharded() const { return nearest<bool>(this, &BlockConfig::sharded).value_or(false); }

bool Scope::sync_batch_norm() const {
  return nearest<bool>(this, &BlockConfig::sync_batch_norm).value_or(false);
}

bool Scope::fast_kernels() const {
  return nearest<bool>(this, &BlockConfig::fast_kernels).value_or(false);
}

std::optional<c10::ScalarType> Scope::precision() const {
  return nearest<c10::ScalarType>(this, &BlockConfig::precision);
}

detail::LabelPtr detail::region_label(std::string_view parent_path, std::string_view name,
                                      const BlockConfig& config) {
  return std::make_shared<BlockLabel>(join_path(parent_path, name), "region",
                                      std::make_shared<BlockConfig>(config));
}

ScopePtr current_scope() { return current; }

bool is_lazy_mode() { return lazy; }

bool detail::heeds_guards() { return current_listener != nullptr || lazy; }

ScopeGuard::ScopeGuard(const ScopePtr& scope) {
  if (!scope) detail::fail("ScopeGuard: the scope is null.");
  if (current_listener != nullptr) current_listener->enter_block(scope->block_);
  enter(current ? std::make_shared<Scope>(current, scope->block_) : scope);
}

void ScopeGuard::enter_module(const torch::nn::Module& module) {
  if (current_listener == nullptr) return;
  if (auto scope = current_listener->enter_module(&module, current)) {
    enter(std::move(scope));
  }
}

void ScopeGuard::enter_region(std::string_view name, const BlockConfig& config) {
  if (name.empty() || name.find('.') != std::string_view::npos) {
    detail::fail("ScopeGuard: the region name \"{}\" is empty or has a dot.", name);
  }
  if (config.sync_batch_norm() || config.precision()) {
    detail::fail("ScopeGuard: the region {} sets {}. Set that on a block.", name,
                 config.precision() ? "precision" : "sync_batch_norm");
  }
  if (current_listener == nullptr) return;
  current_listener->enter_region(name, config);
  enter(std::make_shared<Scope>(current, detail::region_label(current->path(), name, config)));
}

void ScopeGuard::enter(ScopePtr scope) {
  outer_ = std::exchange(current, std::move(scope));
  listener_ = current_listener;
  entered_ = true;
  if (listener_ != nullptr && listener_->on_guard) listener_->on_guard(*current);
}

void ScopeGuard::leave() {
  current = std::move(outer_);
  if (listener_ != nullptr && listener_ == current_listener) listener_->leave();
}

detail::RootScope::RootScope(GuardListener* listener, ScopePtr root, Ops ops)
    : was_lazy_(std::exchange(lazy, ops == Ops::kLazy)),
      outer_listener_(std::exchange(current_listener, listener)),
      outer_scope_(std::exchange(current, std::move(root))) {}

detail::RootScope::~RootScope() {
  lazy = was_lazy_;
  current_listener = outer_listener_;
  current = std::move(outer_scope_);
}

}  // namespace blockgraph
