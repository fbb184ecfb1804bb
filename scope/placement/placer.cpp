#include "blockgraph/scope/placement/placer.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <cctype>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/transform.hpp>

#include "blockgraph/scope/foreign_line.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/placement/attribution.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

uint64_t hash_text(std::string_view text) { return std::hash<std::string_view>{}(text); }

/// Unlike c10::hash_combine, this spreads each number over all bits, so that digests do not
/// collide.
uint64_t mix(uint64_t digest, uint64_t number) {
  digest = (digest ^ number) * 0x9E3779B97F4A7C15;
  return digest ^ digest >> 29;
}

template <class Numbers>
uint64_t mix_all(uint64_t digest, const Numbers& numbers) {
  for (const auto number : numbers) digest = mix(digest, static_cast<uint64_t>(number));
  return mix(digest, numbers.size());
}

/// Completes the step that `link` leads to, and starts the next link.
void finish_step(std::vector<Step>& steps, Step& link, Step::Kind kind, uint64_t callee) {
  link.kind = kind;
  link.call = c10::hash_combine(link.call, callee);
  link.site = c10::hash_combine(link.site, callee);
  steps.push_back(std::exchange(link, {}));
}

/// Whether `line` has the function `name`, and nowhere after an object, as in `a.name` and
/// `a->Base::name`, or as a pointer to a member.
bool names_without_object(std::string_view line, std::string_view name) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  bool named = false;
  for (size_t at = line.find(name); at != line.npos; at = line.find(name, at + 1)) {
    std::string_view before = line.substr(0, at);
    const std::string_view after = line.substr(at + name.size());
    if ((!before.empty() && is_letter(before.back())) || (!after.empty() && is_letter(after[0])))
      continue;
    while (!before.empty() && (is_letter(before.back()) || before.back() == ':'))
      before.remove_suffix(1);
    for (const std::string_view access : {".", "->", "&", "template "}) {
      if (before.ends_with(access)) return false;
    }
    named = true;
  }
  return named;
}

/// Whether a frame could be another block's method, given the line that called it. Debug info has
/// only bare names for functions with internal linkage, whether or not they are methods. One that
/// is called without an object is a free function or the caller's own method.
bool could_be_method(const Frame& frame, std::string_view line) {
  return frame.bare && frame.function != "main" && !frame.function.starts_with("operator") &&
         !names_without_object(line, frame.function);
}

/// Whether the calling line names the method by its class and no object, as for a static one.
bool is_called_without_object(const Frame& method, std::string_view line) {
  if (method.function == "forward") return false;
  const std::string_view type =
      std::string_view(method.class_name).substr(method.class_name.rfind(':') + 1);
  return names_without_object(line, fmt::format("{}::{}", type, method.function));
}

bool lacks_debug_info(const CallStack& stack) {
  if (!stack.empty() && foreign_line_at(stack.back()) != nullptr) return false;
  return std::ranges::any_of(stack, [](uintptr_t at) { return frames_at(at).back().opaque; });
}

}  // namespace

std::string where(const Site& site) {
  if (!site.scope) return "an earlier line";
  const std::string block =
      (site.placement == Placement::kGuessed ? "probably " : "") + display_path(*site.scope);
  if (site.location.line != 0) return fmt::format("{} ({})", block, short_location(site.location));
  return site.opaque ? block + " (compile with -g1 for the line)" : block;
}

size_t Placer::PathHash::operator()(const PathKey& key) const {
  const auto& [stack, guards, op_name] = key;
  return mix_all(mix_all(hash_text(op_name), stack), guards);
}

int Placer::observe(CallStack stack, std::string_view op_name) {
  const auto entry = distinct_.try_emplace({std::move(stack), guards_, op_name}).first;
  entry->second.key = &entry->first;
  paths_.push_back(&entry->second);
  ObservedOp& op = ops_.emplace_back();
  // A guard tells the calls around it as much as a parameter does.
  const auto names_block = [&](int guard) { return !all_guards_[guard].blocks.empty(); };
  if (const auto guard = std::find_if(guards_.rbegin(), guards_.rend(), names_block);
      guard != guards_.rend()) {
    op.owners.push_back(all_guards_[*guard].blocks);
  }
  return static_cast<int>(ops_.size()) - 1;
}

void Placer::push(Guard guard) {
  if (walks_at_guards) guard.stack = stack();
  if (twin != nullptr) {
    twin->guards_.push_back(static_cast<int>(twin->all_guards_.size()));
    twin->all_guards_.push_back(guard);
  }
  guards_.push_back(static_cast<int>(all_guards_.size()));
  all_guards_.push_back(std::move(guard));
}

void Placer::leave() {
  guards_.pop_back();
  if (twin != nullptr) twin->guards_.pop_back();
}

ScopePtr Placer::enter_module(const void* module, const ScopePtr& current) {
  const auto found = index_.paths.find(module);
  if (found == index_.paths.end()) return nullptr;
  push({.blocks = found->second, .in_own_method = foreign_line() == nullptr});
  const int block = std::ranges::max(found->second, {}, [&](int b) {
    return index_.labels[b]->path.starts_with(current->path());
  });
  // Blocks with no guard between the current scope and this one still pass their config down.
  std::vector<int> chain;
  for (int b = block; b != kNone && index_.labels[b]->path.size() > current->path().size();
       b = index_.outline.blocks[b].parent) {
    chain.push_back(b);
  }
  if (chain.empty() && index_.labels[block]->path != current->path()) chain.push_back(block);
  ScopePtr scope = current;
  for (auto b = chain.rbegin(); b != chain.rend(); ++b) {
    scope = std::make_shared<Scope>(scope, index_.labels[*b]);
  }
  return scope;
}

void Placer::enter_block(const LabelPtr& block) {
  if (blocks_by_label_.empty()) {
    for (int b = 0; const LabelPtr& label : index_.labels) blocks_by_label_[label.get()] = b++;
  }
  const auto found = blocks_by_label_.find(block.get());
  if (found == blocks_by_label_.end()) return push({.name = block->path, .label = block});
  push({.blocks = {&found->second, 1}});
}

void Placer::enter_region(std::string_view name, const BlockConfig& config) {
  push({.name = std::string(name), .config = config});
}

Placer::Path Placer::trace_back(const CallStack& stack, std::string_view op_name) const {
  Path path;
  Step link;
  bool started = false;  // Frames before the first method cannot be inside a block's forward.
  for (const uintptr_t address : stack) {
    const std::vector<Frame>& frames = frames_at(address);
    if (enters_dispatcher(frames.front())) break;
    for (const Frame& frame : frames) {
      const auto named = class_ids_.find(frame.class_name);
      const bool any = frame.bare && !frame.library && frame.function == "forward";
      if (any || (named != class_ids_.end() && !is_called_without_object(frame, link.source))) {
        link.class_id = any ? Step::kAnyClass : named->second;
        link.function = c10::get_hash(frame.class_name, frame.function);
        finish_step(path.steps, link, Step::Kind::kMethod, link.function);
        started = true;
      } else if (started && !frame.library && could_be_method(frame, link.source)) {
        link.opaque = true;
      }
      const uint32_t line = frame.location.line;
      const bool inlined_call = &frame != &frames.back();
      link.call = c10::hash_combine(link.call, inlined_call ? line : address);
      link.site = c10::hash_combine(link.site, line != 0 ? line : address);
      link.opaque |= frame.opaque;
      link.in_loop |= frame.in_loop;
      if (link.line == 0) std::tie(link.line, link.statement) = std::tie(line, frame.statement);
      if (line == 0 || frame.library) continue;
      path.location = frame.location;
      link.source = source_line(frame.location);
    }
  }
  // An interpreter names each of its blocks with a guard, so none can be running unseen.
  if (const SourceLocation* line = stack.empty() ? nullptr : foreign_line_at(stack.back())) {
    path.location = *line;
    link.opaque = false;
  }
  finish_step(path.steps, link, Step::Kind::kOp, hash_text(op_name));
  return path;
}

void Placer::find_steps(Path& path) {
  if (class_ids_.empty()) {
    for (int id = 0; const std::string& name : index_.outline.classes) class_ids_[name] = id++;
  }
  const PathKey* key = path.key;
  const auto& [stack, guards, op_name] = *key;
  path = trace_back(stack, op_name);
  path.key = key;
  // The innermost first, so that an insertion does not move the steps of those still to come.
  for (auto id = guards.rbegin(); id != guards.rend(); ++id) {
    const Guard& guard = all_guards_[*id];
    const std::vector<Step> made_at = trace_back(guard.stack, {}).steps;
    const size_t methods = std::min(made_at.size(), path.steps.size()) - 1;
    Step step{.kind = guard.blocks.empty() ? Step::Kind::kRegion : Step::Kind::kGuard,
              .call = c10::get_hash(*id, guard.name),
              .site = made_at.back().site,
              .line = made_at.back().line,
              .blocks = guard.blocks,
              .region = *id};
    const auto position = path.steps.begin() + static_cast<ptrdiff_t>(methods);
    if (guard.in_own_method && methods > 0 && !made_at.back().opaque) {
      Step& method = *(position - 1);
      const auto& classes = index_.outline.blocks[guard.blocks.front()].classes;
      if (method.class_id == Step::kAnyClass || std::ranges::count(classes, method.class_id) > 0) {
        method.kind = step.kind;
        method.call = step.call;
        method.blocks = step.blocks;
        continue;
      }
    }
    path.steps.insert(position, step);
  }
}

SourceLocation Placer::location_of(const CallStack& stack) {
  SourceLocation innermost;
  for (const uintptr_t address : stack) {
    for (const Frame& frame : frames_at(address)) {
      if (!frame.library && frame.location.line != 0) innermost = frame.location;
    }
  }
  return innermost;
}

Site Placer::resolve(int number) {
  Path& path = *paths_[number];
  if (path.steps.empty()) find_steps(path);
  ops_[number].steps = path.steps;
  return {.location = path.location,
          .opaque =
              std::ranges::any_of(path.steps, &Step::opaque) && lacks_debug_info(stack_of(number))};
}

LabelPtr Placer::label_of_region(int region, const Scope& outer) const {
  const Guard& guard = all_guards_[region];
  return guard.label ? guard.label : region_label(outer.path(), guard.name, guard.config);
}

uint64_t Placer::digest() const {
  uint64_t digest = 0;
  for (const Guard& guard : all_guards_) {
    digest = mix_all(mix_all(mix(digest, hash_text(guard.name)), guard.stack), guard.blocks);
    digest = mix(digest, guard.in_own_method ? 1 : 0);
  }
  for (size_t i = 0; i < ops_.size(); ++i) {
    const ObservedOp& op = ops_[i];
    if (paths_[i]->hash == 0) paths_[i]->hash = PathHash()(*paths_[i]->key);
    digest = mix_all(mix(digest, paths_[i]->hash), op.feeds);
    for (const std::span<const int> owners : op.owners) digest = mix_all(digest, owners);
    digest = mix(digest, (op.reads_foreign ? 1 : 0) + (op.failed ? 2 : 0));
  }
  return digest;
}

const std::vector<Site>& Placer::place(const ScopePtr& outer, KnownSites& known) {
  KnownSites::Key key{digest(), outer};
  for (const Guard& guard : all_guards_) key.guards.emplace_back(guard.config, guard.label);
  const auto is_same = [&](const auto& call) { return call.first == key; };
  return known.calls_.find_or_add(is_same, [&] { return std::pair(key, place(outer)); }).second;
}

std::vector<Site> Placer::place(const ScopePtr& outer) {
  std::vector<Site> sites;
  sites.reserve(ops_.size());
  for (int number = 0; number < op_count(); ++number) sites.push_back(resolve(number));
  const Attribution found = attribute(index_.outline, ops_);

  std::unordered_map<const void*, decltype(Site::candidates)> lists;
  const auto apply = [&](Site& site, const Doubt& doubt) {
    if (!doubt || doubt->size() < 2) return;
    const auto module = [&](int b) { return index_.outline.blocks[b].module; };
    const auto [list, is_new] = lists.try_emplace(doubt.get());
    // The paths of one shared module are no rivals.
    if (is_new &&
        !std::ranges::all_of(*doubt, [&](int b) { return module(b) == module(doubt->front()); })) {
      list->second =
          std::make_shared<std::vector<LabelPtr>>(*doubt | ranges::views::transform([&](int b) {
            return index_.labels[b];
          }) | ranges::to_vector);
    }
    if (!list->second) return;
    site.placement = Placement::kGuessed;
    site.candidates = list->second;
  };

  std::vector<Site> calls;
  std::unordered_map<std::string_view, int> call_counts;
  for (const Attribution::Call& call : found.calls) {
    Site site = call.parent == kNone ? Site{.scope = outer} : calls[call.parent];
    const LabelPtr label = call.region == kNone ? index_.labels[call.block]
                                                : label_of_region(call.region, *site.scope);
    site.scope = std::make_shared<Scope>(site.scope, label,
                                         call.counts ? call_counts[label->path]++ : kNone);
    if (call.exact && call.region == kNone) site.candidates = nullptr;
    if (!site.candidates) site.placement = call.exact ? Placement::kExact : Placement::kInferred;
    apply(site, call.doubt);
    log(LogLevel::kBlocks, "block {}:{}, call {}", label->path, label->class_name,
        site.scope->call_number());
    calls.push_back(std::move(site));
  }

  for (size_t i = 0; i < ops_.size(); ++i) {
    Site& site = sites[i];
    const Site& call = calls[found.ops[i].call];
    site.scope = call.scope;
    site.placement = call.placement;
    site.candidates = call.candidates;
    apply(site, found.ops[i].doubt);
  }
  return sites;
}

}  // namespace blockgraph::detail
