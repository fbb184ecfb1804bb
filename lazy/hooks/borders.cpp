#include "blockgraph/lazy/hooks/borders.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

Borders::Borders(const ModuleIndex& index, const HookTable& table, Placer& host)
    : index_(index),
      table_(table),
      host_(host),
      placer_(index, host.entry()),
      live_(index, placer_, std::make_shared<Scope>(nullptr, index.labels.front())) {
  host.twin = &placer_;
  host.walks_at_guards = true;
  live_.matters = [this](int block) { return table_.has_any_in(index_.outline, block); };
}

ObservedOp& Borders::observe(const c10::OperatorHandle& op) {
  return placer_.op(placer_.observe(placer_.stack(), op.operator_name().name));
}

std::span<const LivePlacer::Call> Borders::place() {
  last_ = live_.place_last();
  for (const auto& [block, includes_parts] : live_.doubts()) {
    for (int b = block; b < (includes_parts ? index_.outline.blocks[block].end : block + 1); ++b) {
      if (!table_.hooks[b].empty()) refuse(b, last_);
      if (table_.mixes_precisions() && table_.precisions[b] != precision())
        refuse_precision(b, last_);
    }
    // Such a block may not be running at all.
    if (const int parent = index_.outline.blocks[block].parent;
        table_.mixes_precisions() && !includes_parts && parent != kNone &&
        table_.precisions[parent] != precision())
      refuse_precision(block, last_);
  }
  scopes_.push_back(last_.scope);
  digest_ = c10::hash_combine(digest_, std::hash<const void*>()(&last_.scope->config()));
  return live_.calls();
}

std::vector<int> Borders::hooked_around(const Scope* scope) const {
  std::vector<int> blocks;
  for (; scope != nullptr; scope = scope->previous().get()) {
    const auto found = table_.blocks.find(&scope->config());
    if (found != table_.blocks.end() && found->second != 0 && !table_.hooks[found->second].empty())
      blocks.push_back(found->second);
  }
  std::ranges::sort(blocks);
  blocks.erase(std::ranges::unique(blocks).begin(), blocks.end());
  return blocks;
}

int Borders::find_doubted(const Site& site) const {
  const Outline& outline = index_.outline;
  const std::vector<int> around = hooked_around(site.scope.get());
  for (const LabelPtr& candidate : *site.candidates) {
    std::vector<int> other;
    for (const BlockLabel* label = candidate.get(); label->parent; label = label->parent.get()) {
      const int block = table_.blocks.at(label->config.get());
      if (!table_.hooks[block].empty()) other.push_back(block);
    }
    for (const int block : around) {
      if (std::ranges::count(other, block) == 0) return block;
    }
    for (const int block : other) {
      if (std::ranges::count(around, block) == 0) return block;
    }
    // The op may lie in any part of another candidate that would leave no sign of having run.
    if (site.scope->path().starts_with(candidate->path)) continue;
    const int top = table_.blocks.at(candidate->config.get());
    for (int block = top + 1; block < outline.blocks[top].end; ++block) {
      if (!table_.hooks[block].empty() && !outline.blocks[block].has_tensors) return block;
    }
  }
  return kNone;
}

int Borders::block_of(const Scope& innermost) const {
  for (const Scope* scope = &innermost; scope != nullptr; scope = scope->previous().get()) {
    const auto found = table_.blocks.find(&scope->config());
    if (found != table_.blocks.end()) return found->second;
  }
  return 0;
}

void Borders::confirm_precision(const Scope& chosen, const Site& site) const {
  const Outline& outline = index_.outline;
  const std::optional<at::ScalarType> applied = chosen.precision();
  if (const int block = block_of(*site.scope); site.scope->precision() != applied)
    refuse_precision(outline.contains(block, block_of(chosen)) ? block_of(chosen) : block, site);
  for (size_t i = 0; site.candidates && i < site.candidates->size(); ++i) {
    const BlockLabel& candidate = *(*site.candidates)[i];
    const int top = table_.blocks.at(candidate.config.get());
    // The op may lie in any part of another candidate that would leave no sign of having run.
    const int end =
        site.scope->path().starts_with(candidate.path) ? top + 1 : outline.blocks[top].end;
    for (int block = top; block < end; ++block) {
      if (table_.precisions[block] != applied &&
          (block == top || !outline.blocks[block].has_tensors))
        refuse_precision(block, site);
    }
  }
}

void Borders::confirm() {
  constexpr size_t kMostDigests = 4096;
  const uint64_t digest = c10::hash_combine(digest_, placer_.digest());
  if (const std::scoped_lock lock(table_.mutex); table_.confirmed.contains(digest)) return;
  const std::vector<Site> sites = placer_.place(nullptr);
  for (size_t op = 0; op < scopes_.size(); ++op) {
    std::vector<int> differing;
    std::ranges::set_symmetric_difference(hooked_around(sites[op].scope.get()),
                                          hooked_around(scopes_[op].get()),
                                          std::back_inserter(differing));
    if (!differing.empty()) refuse(differing.front(), sites[op]);
    const int doubted = sites[op].candidates ? find_doubted(sites[op]) : kNone;
    if (doubted != kNone) refuse(doubted, sites[op]);
    if (table_.mixes_precisions()) confirm_precision(*scopes_[op], sites[op]);
  }
  const std::scoped_lock lock(table_.mutex);
  if (table_.confirmed.size() == kMostDigests) table_.confirmed.clear();
  table_.confirmed.insert(digest);
}

void Borders::refuse_precision(int block, const Site& site) const {
  refuse(block, site, kOtherPrecision, "Give it the precision of its parent");
}

void Borders::refuse(int block, const Site& site, std::string_view what,
                     std::string_view otherwise) const {
  const BlockLabel& label = *index_.labels[block];
  const std::string path = display_path(label.path, label.class_name);
  const Outline::Block& own = index_.outline.blocks[block];
  if (own.parent != kNone && index_.outline.blocks[own.parent].kind == Outline::Kind::kCompiled) {
    throw HookError(fmt::format("{} {}, and it is a guess where libtorch's {} calls it. {}.", path,
                                what, label.parent->class_name, otherwise));
  }
  const bool has_line = site.location.line != 0;
  const bool is_users = own.kind == Outline::Kind::kUser;
  throw HookError(fmt::format(
      "{} {}, and it is a guess whether the op {} lies in a call of that block. {}{}", path, what,
      has_line ? "at " + short_location(site.location) : "in " + display_path(*site.scope),
      !has_line ? "Compile the model with -g1, or settle it: "
      : source_line(site.location).empty()
          ? fmt::format("Put back the source file {}, or settle it: ", site.location.file)
          : "To settle it, ",
      is_users ? fmt::format("start the forward of {} with `bg::ScopeGuard guard(*this);`.",
                             label.class_name)
               : "give its call, and those of its siblings of that class, each a block of code "
                 "that starts with `bg::ScopeGuard guard(*module);`."));
}

}  // namespace blockgraph::detail
