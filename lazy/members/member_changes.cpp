// Which of the words that forward changed can be put back.

#include <algorithm>
#include <bit>
#include <deque>

#include "blockgraph/lazy/members/members.h"
#include "blockgraph/lazy/members/tensor_words.h"
#include "blockgraph/scope/platform/binaries.h"
#include "blockgraph/scope/platform/containers.h"
#include "blockgraph/scope/platform/heap.h"

namespace blockgraph::detail {

class Members::Comparison {
 public:
  Comparison(const Members& members, const Recording& recording)
      : members_(members), recording_(recording) {
    // This loop has to run before any Write holds a reference to a tensor.
    for (const auto& [word, pinned] : members.pinned_) {
      unexplained_[word] = pinned.references - static_cast<int>(pinned.tensor.use_count());
    }
  }

  Changes run() && {
    const std::vector<bool> exists = members_.existing();
    for (size_t r = 0; r < exists.size(); ++r) {
      if (exists[r]) scan(members_.regions_[r], members_.before_[r].words);
    }
    for (const auto& [owner, now, old] : members_.pointees_.changes()) {
      if (now.empty()) changes_.irreversible = owner;
      const Region& object = shared_objects_.emplace_back(now, owner, /*search=*/true);
      for (size_t i = 0; i < now.size(); ++i) {
        if (now[i] != old[i]) add_plain(object, old, i);
      }
    }
    for (const auto& [region, old, i] : plain_) {
      if (!stands_alone(*region, old, i) || is_in_lock(old, region->words, i))
        changes_.irreversible = region->owner;
    }
    for (Write& write : changes_.writes) {
      const auto word = std::bit_cast<Word>(write.before.unsafeGetTensorImpl());
      write.captured =
          write.before.defined() && unexplained_[word] + recording_.references_to(write.before) < 0;
    }
    for (const auto& [slot, owner] : unconfirmed_) changes_.irreversible = owner;
    if (changes_.irreversible) {
      changes_.plain.clear();
      std::erase_if(changes_.writes, [](const Write& write) { return write.stale.has_value(); });
    }
    return std::move(changes_);
  }

 private:
  using Words = std::span<const Word>;

  /// How far before its flag the value of an optional is looked into.
  static constexpr size_t kOptionalWords = 8;

  std::optional<at::Tensor> tensor_of(Word word) const {
    const auto pinned = members_.pinned_.find(word);
    if (pinned != members_.pinned_.end()) return pinned->second.tensor;
    at::Tensor made = recording_.tensor_at(std::bit_cast<void*>(word));
    return made.defined() ? std::optional(std::move(made)) : std::nullopt;
  }

  std::optional<std::vector<at::Tensor>> tensors_of(Words words) const {
    std::vector<at::Tensor> tensors;
    for (const Word word : words) {
      auto tensor = tensor_of(word);
      if (!tensor) return std::nullopt;
      tensors.push_back(std::move(*tensor));
    }
    return tensors;
  }

  void scan(const Region& region, Words old) {
    const std::span<Word> now = region.words;
    for (size_t i = 0; i < now.size(); ++i) {
      if (now[i] == old[i]) continue;
      if (members_.sight_ == Sight::kOwnWords) {
        changes_.irreversible = region.owner;
        return;
      }
      if (add_write(region, old, i)) continue;
      if (region.search && add_list(region, old, i)) {
        i += kVectorWords - 1;
      } else if (region.search && i > 0 && add_list(region, old, i - 1)) {
        i += kVectorWords - 2;
      } else {
        add_plain(region, old, i);
      }
    }
  }

  void add_plain(const Region& region, Words old, size_t i) {
    if (!is_pointer_change(old[i], region.words[i])) {
      plain_.emplace_back(&region, old, i);
      changes_.plain.push_back({&region.words[i], region.owner, old[i], region.words[i]});
    } else if (!region.gradient) {  // Another thread's backward may have set a gradient meanwhile.
      changes_.irreversible = region.owner;
    }
  }

  /// The padding after a flag or an int may hold the rest of a pointer that lay there before.
  static bool is_pointer_change(Word before, Word after) {
    const bool flag = (before ^ after) == 1 && static_cast<uint8_t>(before) <= 1;
    const bool number = before >> 32 == after >> 32 && !word_at(after) && !word_at(after - 1);
    return !flag && !number && (looks_like_pointer(before) || looks_like_pointer(after));
  }

  bool add_write(const Region& region, Words old, size_t i) {
    auto after = tensor_of(region.words[i]);
    const auto before = members_.pinned_.find(old[i]);
    if (!after || (before == members_.pinned_.end() && !region.search)) return false;
    Write write{.slot = reinterpret_cast<at::Tensor*>(&region.words[i]),
                .owner = region.owner,
                .after = *after};
    if (!region.container.empty()) {
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the words are a member of the model.
      write.list =
          reinterpret_cast<std::vector<at::Tensor>*>(const_cast<Word*>(region.container.data()));
      write.position = i;
    }
    ++unexplained_[region.words[i]];
    if (before == members_.pinned_.end()) {
      write.stale = old[i];
      unconfirmed_[&region.words[i]] = region.owner;
    } else {
      write.before = before->second.tensor;
      write.sole_holder = before->second.holders == 1;
      --unexplained_[old[i]];
    }
    writes_[&region.words[i]] = changes_.writes.size();
    changes_.writes.push_back(std::move(write));
    return true;
  }

  bool add_list(const Region& region, Words old, size_t i) {
    const std::span<Word> now = region.words.subspan(i);
    const auto known = members_.vectors_.find(now.data());
    const bool had_items = known != members_.vectors_.end();
    const Words items = vector_at(now);
    if ((!had_items && (items.empty() || !is_empty_vector(old.subspan(i)))) ||
        (items.empty() && !is_empty_vector(now))) {
      return false;
    }
    auto before = tensors_of(had_items ? Words(members_.before_[known->second].words) : Words());
    auto after = tensors_of(items);
    if (!before || !after) return false;
    changes_.lists.push_back({reinterpret_cast<std::vector<at::Tensor>*>(now.data()), region.owner,
                              std::move(*before), std::move(*after), old[i] != 0});
    return true;
  }

  /// Whether `word` points at a vtable, or at an object with one that has been left alone.
  bool is_intact(Word word) const {
    const auto head = members_.heads_.find(word);
    if (head == members_.heads_.end()) return false;
    return is_static(word) || (is_static(head->second[0]) && head_at(word) == head->second);
  }

  bool is_unknown_pointer(Word word) const {
    if (members_.pinned_.contains(word) || !looks_like_pointer(word) || is_intact(word))
      return false;
    const auto head = head_at(word);
    return !head || !is_tensor_impl(word, *head);
  }

  /// Whether the word at `i` is a value of its own. It may instead be the size of a container,
  /// which follows a pointer, or the flag of an optional, which follows a value that owns
  /// something.
  bool stands_alone(const Region& region, Words old, size_t i) {
    // Module ends with is_training_, and a class's first small members share that word.
    if (!region.search && region.container.empty() && i + 1 == old.size()) return true;
    const auto flag_before = static_cast<uint8_t>(old[i]);
    const auto flag_after = static_cast<uint8_t>(region.words[i]);
    const bool raised = flag_before == 0 && flag_after == 1;
    const bool lowered = flag_before == 1 && flag_after == 0;
    if ((raised || lowered) && !explain_tensors(region, old, i, raised)) return false;
    if (lowered) {
      const Words value = old.first(i).last(std::min(i, kOptionalWords));
      return std::ranges::none_of(value, [&](Word word) { return is_unknown_pointer(word); });
    }
    return i == 0 || writes_.contains(&region.words[i - 1]) || !is_unknown_pointer(old[i - 1]) ||
           (i >= kVectorWords && members_.vectors_.contains(&region.words[i - kVectorWords]));
  }

  /// `Tensor mask; bool ready;` lies in memory as an optional<Tensor> does. They differ in whether
  /// the tensors before the flag held a reference, which their counts tell.
  bool explain_tensors(const Region& region, Words old, size_t flag, bool raised) {
    for (size_t i = flag; i-- > 0;) {
      const auto write = writes_.find(&region.words[i]);
      const auto pinned = members_.pinned_.find(old[i]);
      if (pinned == members_.pinned_.end()) {
        if (!raised || unconfirmed_.erase(&region.words[i]) == 0) break;
        continue;
      }
      const at::Tensor& tensor = pinned->second.tensor;
      const int lost = unexplained_[old[i]] + recording_.references_to(tensor);
      if (!tensor.defined() || lost == 0) continue;
      if (!raised || lost != -1 || write == writes_.end()) return false;
      changes_.writes[write->second].before.reset();
      changes_.writes[write->second].stale = old[i];
    }
    return true;
  }

  const Members& members_;
  const Recording& recording_;
  Changes changes_;
  /// For each tensor, the references that it lost and that no Write accounts for.
  std::unordered_map<Word, int> unexplained_;
  std::unordered_map<const Word*, size_t> writes_;
  /// The owners of the slots that got a tensor in place of none, until an optional's flag is found.
  std::unordered_map<const Word*, int> unconfirmed_;
  std::vector<std::tuple<const Region*, Words, size_t>> plain_;
  /// The shared objects that have changed. Only plain values in them can be put back.
  std::deque<Region> shared_objects_;
};

Members::Changes Members::find_changes(const Recording& recording) const {
  return Comparison(*this, recording).run();
}

}  // namespace blockgraph::detail
