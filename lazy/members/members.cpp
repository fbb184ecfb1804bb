#include "blockgraph/lazy/members/members.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "blockgraph/lazy/graph/prefetch.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/members/tensor_words.h"
#include "blockgraph/scope/platform/containers.h"

namespace blockgraph::detail {
namespace {

static_assert(sizeof(at::Tensor) == sizeof(Word), "a Tensor is taken to be one pointer");

/// The most words that are watched in a vector that holds more than tensors. Every replay compares
/// them.
constexpr size_t kMaxPlainWords = 4096;

Word word_of(const at::Tensor& tensor) { return std::bit_cast<Word>(tensor.unsafeGetTensorImpl()); }

}  // namespace

Members::Members(std::vector<Region> regions, std::vector<at::Tensor> known, Sight sight)
    : sight_(sight), regions_(std::move(regions)) {
  for (at::Tensor& tensor : known) {
    const Word word = word_of(tensor);
    pinned_[word].tensor = std::exchange(tensor, {});
  }
  pinned_[word_of({})];
  const PageCache pages;
  for (size_t r = 0; sight == Sight::kHeap && r < regions_.size();) search(r++);
  for (const Region& region : regions_) {
    before_.push_back({{region.words.begin(), region.words.end()},
                       {region.container.begin(), region.container.end()}});
    for (const Word word : region.words) {
      if (const auto pinned = pinned_.find(word); pinned != pinned_.end()) ++pinned->second.holders;
    }
  }
  if (sight == Sight::kHeap) pointees_ = Pointees(regions_);
  for (auto& [word, pinned] : pinned_) pinned.references = pinned.tensor.use_count();
}

void Members::search(size_t r) {
  const Region region = regions_[r];
  for (size_t i = 0; (region.search || region.gradient) && i < region.words.size(); ++i) {
    if (pin(region.words[i])) continue;
    const std::span<const Word> container = region.words.subspan(i);
    const auto first = first_item(container);
    if (!first || (!pin(*first) && !owns_its_block(container))) continue;
    const std::span<Word> items = vector_at(container);
    if (items.empty() || vectors_.contains(container.data())) continue;
    if (!std::ranges::all_of(items, [&](Word item) { return pin(item); }) &&
        (items.size() > kMaxPlainWords || !owns_its_block(container))) {
      continue;
    }
    vectors_[container.data()] = regions_.size();
    regions_.push_back({.words = items,
                        .owner = region.owner,
                        .search = true,
                        .follow = region.follow,
                        .container = container.first(kVectorWords),
                        .parent = r});
    i += kVectorWords - 1;
  }
}

bool Members::pin(Word word) {
  if (pinned_.contains(word)) return true;
  const auto head = heads_.contains(word) ? std::nullopt : head_at(word);
  if (!head) return false;
  if (!is_tensor_impl(word, *head)) {
    heads_[word] = *head;
    return false;
  }
  using Pointer = c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
  pinned_[word].tensor = at::Tensor(Pointer::reclaim_copy(std::bit_cast<at::TensorImpl*>(word)));
  return true;
}

void Members::for_each_member(c10::function_ref<void(const at::Tensor&, int)> visit) const {
  for (size_t r = 0; r < regions_.size(); ++r) {
    if (!regions_[r].search) continue;
    for (const Word word : before_[r].words) {
      const auto pinned = pinned_.find(word);
      if (pinned != pinned_.end() && pinned->second.tensor.defined())
        visit(pinned->second.tensor, regions_[r].owner);
    }
  }
}

std::vector<const at::Tensor*> Members::gradients() const {
  std::vector<const at::Tensor*> slots;
  for (const Region& region : regions_) {
    if (region.gradient) slots.push_back(reinterpret_cast<at::Tensor*>(region.words.data()));
  }
  return slots;
}

std::vector<bool> Members::existing() const {
  std::vector<bool> exists(regions_.size());
  for (size_t r = 0; r < regions_.size(); ++r) {
    const Region& region = regions_[r];
    exists[r] = (!region.parent || exists[*region.parent]) &&
                std::ranges::equal(region.container, before_[r].container);
  }
  return exists;
}

bool Members::are_at_rest() const {
  const MemberGuard now = guard({}, {});
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return now.find_change() == nullptr && !now.pointees().find_change();
}

void Members::undo(const Changes& changes) {
  for (const ListWrite& list : changes.lists) {
    *list.slot = list.before;
    if (!list.had_memory) list.slot->shrink_to_fit();
  }
  for (const PlainWrite& write : changes.plain) *write.slot = write.before;
  for (const Write& write : changes.writes) {
    *write.slot = write.before;
    if (write.stale) *reinterpret_cast<Word*>(write.slot) = *write.stale;
  }
}

bool Members::redo(Changes& changes) {
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  const auto has_list = [&](const ListWrite& list) {
    return std::ranges::equal(*list.slot, list.before, is_same);
  };
  const auto has_word = [](const PlainWrite& write) { return *write.slot == write.before; };
  for (Write& write : changes.writes) {
    if (write.list != nullptr && write.position >= write.list->size()) return false;
    if (write.list != nullptr) write.slot = &(*write.list)[write.position];
    if (!write.stale && !write.slot->is_same(write.before)) return false;
  }
  if (!std::ranges::all_of(changes.lists, has_list) ||
      !std::ranges::all_of(changes.plain, has_word))
    return false;
  for (ListWrite& list : changes.lists) list.slot->swap(list.after);
  for (const PlainWrite& write : changes.plain) *write.slot = write.after;
  for (const Write& write : changes.writes) {
    if (write.stale) std::construct_at(write.slot);
    *write.slot = write.after;
  }
  return true;
}

void Members::take_back(Changes& changes) {
  for (Write& write : changes.writes) {
    if (write.list != nullptr) write.slot = &write.list->at(write.position);
  }
  for (ListWrite& list : changes.lists) list.slot->swap(list.after);
  undo({.writes = changes.writes, .plain = changes.plain});
}

MemberGuard Members::guard(std::span<const Write* const> free,
                           std::span<const ListWrite> lists) const {
  MemberGuard guard;
  const std::vector<bool> exists = existing();
  for (size_t r = 0; r < regions_.size(); ++r) {
    if (exists[r]) guard.regions_->push_back(regions_[r]);
  }
  for (const ListWrite& list : lists) {
    guard.regions_->push_back(
        {{reinterpret_cast<Word*>(list.slot->data()), list.slot->size()}, list.owner});
  }
  for (const Write* write : free) {
    MemberGuard::Assigned& assigned = guard.assigned_[write->slot];
    assigned.slot = write->slot;
    if (write->slot->defined()) assigned.type = TensorType::of(*write->slot);
  }
  for (const Region& region : *guard.regions_) {
    for (const Word& word : region.words) {
      guard.words_.push_back(word);
      const auto assigned = guard.assigned_.find(&word);
      if (assigned != guard.assigned_.end()) assigned->second.region = &region;
    }
  }
  guard.pointees_ = pointees_.find_change() ? Pointees(*guard.regions_) : pointees_;
  return guard;
}

const Region* MemberGuard::find_change() const {
  static const Word undefined = word_of({});
  std::span<const Word> expected = words_;
  for (size_t r = 0; r < regions_->size(); ++r) {
    constexpr size_t kAhead = 12;
    if (r + kAhead < regions_->size()) prefetch((*regions_)[r + kAhead].words);
    const Region& region = (*regions_)[r];
    const std::span<const Word> was = expected.first(region.words.size());
    expected = expected.subspan(was.size());
    Word differences = 0;  // Most regions are a word or two, for which calling memcmp costs more.
    for (size_t i = 0; i < was.size(); ++i) differences |= region.words.data()[i] ^ was.data()[i];
    if (differences == 0) continue;
    if (region.gradient && region.words[0] != undefined && was[0] != undefined) continue;
    for (size_t i = 0; i < was.size(); ++i) {
      if (region.words[i] != was[i] && !assigned_.contains(&region.words[i])) return &region;
    }
  }
  // Only now is it certain that each of these slots holds a Tensor.
  for (const auto& [address, assigned] : assigned_) {
    const auto& [region, slot, type] = assigned;
    if (type ? !has_type(*slot, *type) : slot->defined()) return region;
  }
  return nullptr;
}

}  // namespace blockgraph::detail
