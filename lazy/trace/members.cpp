#include "blockgraph/lazy/trace/members.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/trace/lazy_tensor.h"

namespace blockgraph::detail {
namespace {

static_assert(sizeof(at::Tensor) == sizeof(Word), "a Tensor is taken to be one pointer");

constexpr size_t kMaxElementWords = 1 << 16;

Word word_of(const at::Tensor& tensor) { return std::bit_cast<Word>(tensor.unsafeGetTensorImpl()); }

bool could_be_pointer(Word word) {
  return word >= (1 << 16) && word < (Word{1} << 56) && word % sizeof(Word) == 0;
}

/// How a TensorImpl and a StorageImpl begin.
struct Counted {
  Word vtable;
  uint32_t references, weak_references;
  /// A TensorImpl's storage.
  Word first_member;
};

/// Slack and empty optionals hold stale words, which may point at a mere copy of a vtable pointer.
std::optional<Counted> counted_at(Word address, Word vtable) {
  constexpr uint32_t kMaxReferences = 1 << 20;
  std::array<Word, sizeof(Counted) / sizeof(Word)> words{};
  if (!try_read(address, words)) return std::nullopt;
  const auto object = std::bit_cast<Counted>(words);
  const auto is_count = [](uint32_t count) { return count > 0 && count < kMaxReferences; };
  const bool live =
      object.vtable == vtable && is_count(object.references) && is_count(object.weak_references);
  return live ? std::optional(object) : std::nullopt;
}

bool is_tensor_impl(Word address) {
  static const auto vtables = [] {
    const at::Tensor sample = lazy_tensor({});
    return std::pair(*std::bit_cast<const Word*>(sample.unsafeGetTensorImpl()),
                     *std::bit_cast<const Word*>(sample.storage().unsafeGetStorageImpl()));
  }();
  const auto tensor = counted_at(address, vtables.first);
  return tensor && counted_at(tensor->first_member, vtables.second);
}

}  // namespace

bool try_read(Word address, std::span<Word> into) {
  if (!could_be_pointer(address)) return false;
  const iovec local{into.data(), into.size_bytes()};
  const iovec remote{std::bit_cast<void*>(address), into.size_bytes()};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == std::ssize(std::as_bytes(into));
}

std::span<Word> vector_at(std::span<const Word> words) {
  if (words.size() < kVectorWords ||
      !std::ranges::all_of(words.first(kVectorWords), could_be_pointer))
    return {};
  const Word begin = words[0];
  const Word end = words[1];
  const Word capacity = words[2];
  if (begin >= end || end > capacity || capacity - begin > kMaxElementWords * sizeof(Word))
    return {};
  std::vector<Word> copy((end - begin) / sizeof(Word));
  return try_read(begin, copy) ? std::span(std::bit_cast<Word*>(begin), copy.size())
                               : std::span<Word>();
}

Members::Members(std::vector<Region> regions, std::span<const at::Tensor> known) {
  for (const at::Tensor& tensor : known) pinned_[word_of(tensor)].tensor = tensor;
  pinned_[word_of({})];
  for (const Region& region : regions) {
    regions_.push_back(region);
    for (size_t i = 0; region.search && i < region.words.size(); ++i) {
      if (pin(region.words[i])) continue;
      const std::span<Word> items = vector_at(region.words.subspan(i));
      if (items.empty() || !std::ranges::all_of(items, [&](Word item) { return pin(item); }))
        continue;
      regions_.push_back({.words = items,
                          .owner = region.owner,
                          .search = true,
                          .container = region.words.subspan(i, kVectorWords)});
      i += kVectorWords - 1;
    }
  }
  for (const Region& region : regions_) {
    before_.emplace_back(std::vector(region.words.begin(), region.words.end()),
                         std::vector(region.container.begin(), region.container.end()));
    for (const Word word : region.words) {
      if (const auto pinned = pinned_.find(word); pinned != pinned_.end()) ++pinned->second.holders;
    }
  }
}

bool Members::pin(Word word) {
  if (pinned_.contains(word)) return true;
  if (!is_tensor_impl(word)) return false;
  using Pointer = c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
  pinned_[word].tensor = at::Tensor(Pointer::reclaim_copy(std::bit_cast<at::TensorImpl*>(word)));
  return true;
}

void Members::for_each_member(c10::function_ref<void(const at::Tensor&, int)> visit) const {
  for (size_t r = 0; r < regions_.size(); ++r) {
    if (!regions_[r].search) continue;
    for (const Word word : before_[r].first) {
      const auto pinned = pinned_.find(word);
      if (pinned != pinned_.end() && pinned->second.tensor.defined())
        visit(pinned->second.tensor, regions_[r].owner);
    }
  }
}

bool Members::exists(size_t region) const {
  return std::ranges::equal(regions_[region].container, before_[region].second);
}

Members::Changes Members::find_changes(c10::function_ref<at::Tensor(const void*)> tensor_at) const {
  Changes changes;
  for (size_t r = 0; r < regions_.size(); ++r) {
    const Region& region = regions_[r];
    for (size_t i = 0; i < region.words.size() && exists(r); ++i) {
      Word& word = region.words[i];
      if (word == before_[r].first[i]) continue;
      const auto before = pinned_.find(before_[r].first[i]);
      const auto pinned = pinned_.find(word);
      at::Tensor after =
          pinned != pinned_.end() ? pinned->second.tensor : tensor_at(std::bit_cast<void*>(word));
      if (before == pinned_.end() || (pinned == pinned_.end() && !after.defined())) {
        changes.plain = changes.plain.value_or(region.owner);
        continue;
      }
      changes.writes.push_back({std::bit_cast<at::Tensor*>(&word), region.owner,
                                before->second.tensor, std::move(after),
                                before->second.holders == 1});
    }
  }
  return changes;
}

MemberGuard Members::guard(std::span<const Write* const> free) const {
  MemberGuard guard;
  for (size_t r = 0; r < regions_.size(); ++r) {
    if (!exists(r)) continue;
    guard.regions_.push_back(regions_[r]);
    guard.words_.insert(guard.words_.end(), regions_[r].words.begin(), regions_[r].words.end());
  }
  for (const Write* write : free) {
    const at::Tensor& now = *write->slot;
    guard.assigned_[write->slot] = {
        write->slot, now.defined() ? std::optional(TensorType::of(now)) : std::nullopt};
  }
  return guard;
}

std::optional<int> MemberGuard::find_change() const {
  std::span<const Word> expected = words_;
  for (const Region& region : regions_) {
    if (!assigned_.empty() ||
        !std::ranges::equal(region.words, expected.first(region.words.size()))) {
      for (size_t i = 0; i < region.words.size(); ++i) {
        const auto assigned = assigned_.find(&region.words[i]);
        if (assigned == assigned_.end()) {
          if (region.words[i] != expected[i]) return region.owner;
          continue;
        }
        const auto& [slot, type] = assigned->second;
        if (type ? !has_type(*slot, *type) : slot->defined()) return region.owner;
      }
    }
    expected = expected.subspan(region.words.size());
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
