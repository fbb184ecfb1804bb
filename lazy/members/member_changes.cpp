#include "blockgraph/lazy/members/members.h"
#include "blockgraph/scope/platform/binaries.h"

namespace blockgraph::detail {

/// Finds which of the words that forward changed can be put back.
class Members::Comparison {
 public:
  Comparison(const Members& members, Recording run) : members_(members), recording_(run) {}

  MemberChanges run() && {
    // This loop has to run before any change holds a reference to a tensor.
    for (const auto& [word, pinned] : members_.pinned_)
      unexplained_[word] = pinned.references - static_cast<int>(pinned.tensor.use_count());
    for (size_t r = 0; const std::vector<Word>& now : members_.read_all()) {
      const Region& region = members_.regions_[r++];
      if (!now.empty() && now != region.before) scan(region);
    }
    for (const auto& [region, i] : plain_) {
      if (!stands_alone(*region, i) || is_in_held_lock(region->before, i) ||
          is_in_held_lock(region->words, i))
        changes_.irreversible = region->owner;
    }
    for (const auto& [slot, owner] : unconfirmed_) changes_.irreversible = owner;
    if (changes_.irreversible) changes_.plain.clear();
    return std::move(changes_);
  }

 private:
  /// Returns the tensors that `words` point at, if each is a member's or one that forward made.
  std::optional<std::vector<at::Tensor>> tensors_of(Words words) const {
    std::vector<at::Tensor> tensors;
    for (const Word word : words) {
      const auto pinned = members_.pinned_.find(word);
      const bool is_new = pinned == members_.pinned_.end();
      tensors.push_back(is_new ? recording_.made_at(std::bit_cast<void*>(word))
                               : pinned->second.tensor);
      if (is_new && !tensors.back().defined()) return std::nullopt;
    }
    return tensors;
  }

  void scan(const Region& region) {
    // Of what lies behind the members, only plain values in a shared object can be put back.
    const bool behind = region.kind == Kind::kBehind;
    if (!members_.follows_ ||
        (behind && shared_object_at(region.control).value_or(SharedObject()).start !=
                       std::bit_cast<Word>(region.words.data()))) {
      changes_.irreversible = region.owner;
      return;
    }
    for (size_t i = 0; i < region.words.size(); ++i) {
      if (region.words[i] == region.before[i] || (!behind && add_write(region, i))) continue;
      // A vector that grows within its capacity changes from its second word on.
      if (const bool here = add_list(region, i); here || (i > 0 && add_list(region, i - 1))) {
        i += kVectorWords - (here ? 1 : 2);
      } else if (is_pointer_change(region.before[i], region.words[i])) {
        changes_.irreversible = region.owner;
      } else {
        plain_.emplace_back(&region, i);
        changes_.plain.push_back(
            {&region.words[i], region.owner, region.before[i], region.words[i]});
      }
    }
  }

  /// The padding after a flag or an int may hold the rest of a pointer that lay there before.
  static bool is_pointer_change(Word before, Word after) {
    const bool flag = (before ^ after) == 1 && static_cast<uint8_t>(before) <= 1;
    const bool number = before >> 32 == after >> 32 && !read_at<Word>(after & ~7UL) &&
                        !read_at<Word>((after - 1) & ~7UL);
    return !flag && !number && (looks_like_pointer(before) || looks_like_pointer(after));
  }

  bool add_write(const Region& region, size_t i) {
    const Words old = region.before;
    const auto after = tensors_of(region.words.subspan(i, 1));
    const auto before = members_.pinned_.find(old[i]);
    if (!after || (before == members_.pinned_.end() && region.kind == Kind::kBase)) return false;
    MemberChanges::Write write{
        reinterpret_cast<at::Tensor*>(&region.words[i]), region.owner, {}, after->front()};
    if (region.kind == Kind::kMembers)
      write.list = reinterpret_cast<std::vector<at::Tensor>*>(region.container.data());
    write.position = i;
    ++unexplained_[region.words[i]];
    if (before == members_.pinned_.end()) {
      write.stale = old[i];
      unconfirmed_[&region.words[i]] = region.owner;
    } else {
      write.before = before->second.tensor;
      --unexplained_[old[i]];
    }
    writes_[&region.words[i]] = changes_.writes.size();
    changes_.writes.push_back(std::move(write));
    return true;
  }

  bool add_list(const Region& region, size_t i) {
    if (region.kind != Kind::kMembers) return false;
    const Words old = region.before;
    const std::span<Word> now = region.words.subspan(i);
    const auto known = members_.vectors_.find(now.data());
    const bool had_items = known != members_.vectors_.end();
    const Words items = vector_at(now);
    if ((!had_items && (items.empty() || !is_empty_vector(old.subspan(i)))) ||
        (items.empty() && !is_empty_vector(now)) || is_poisoned(items))
      return false;
    auto before = tensors_of(had_items ? Words(members_.regions_[known->second].before) : Words());
    auto after = tensors_of(items);
    if (!before || !after) return false;
    changes_.lists.push_back({reinterpret_cast<std::vector<at::Tensor>*>(now.data()), region.owner,
                              std::move(*before), std::move(*after), old[i] != 0});
    return true;
  }

  /// Whether `word` may belong to a container. A vtable does not, nor a module or another object
  /// with a vtable that has been left alone.
  bool is_unknown_pointer(Word word) const {
    if (members_.pinned_.contains(word) || !looks_like_pointer(word) || is_static(word))
      return false;
    const auto head = read_at<Head>(word);
    const auto was = members_.heads_.find(word);
    const bool is_intact = was != members_.heads_.end() && head == was->second;
    return !(is_intact && is_static(was->second[0])) && !tensor_at(word);
  }

  /// Whether the word at `i` is a value of its own. It may instead be the size of a container,
  /// which follows a pointer, or the flag of an optional, which follows a value that owns
  /// something.
  bool stands_alone(const Region& region, size_t i) {
    const Words old = region.before;
    // Module ends with is_training_, and a class's first small members share that word.
    if (region.kind == Kind::kBase && region.container.empty() && i + 1 == old.size()) return true;
    const auto flag_before = static_cast<uint8_t>(old[i]);
    const auto flag_after = static_cast<uint8_t>(region.words[i]);
    const bool raised = flag_before == 0 && flag_after == 1;
    const bool lowered = flag_before == 1 && flag_after == 0;
    if ((raised || lowered) && !explain_tensors(region, old, i, raised)) return false;
    if (lowered) {
      const Words value = old.first(i).last(std::min<size_t>(i, 8));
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
  Recording recording_;
  MemberChanges changes_;
  /// For each tensor, the references that it lost and that no Write accounts for.
  std::unordered_map<Word, int> unexplained_;
  std::unordered_map<const Word*, size_t> writes_;
  /// The owners of the slots that got a tensor in place of none, until an optional's flag is found.
  std::unordered_map<const Word*, int> unconfirmed_;
  std::vector<std::pair<const Region*, size_t>> plain_;
};

MemberChanges Members::find_changes(const Recording& recording) const {
  return Comparison(*this, recording).run();
}

void MemberChanges::undo() const {
  for (const ListWrite& list : lists) {
    *list.slot = list.before;
    if (!list.had_memory) list.slot->shrink_to_fit();
  }
  for (const PlainWrite& write : plain) *write.slot = write.before;
  for (const Write& write : writes) {
    *write.slot = write.before;
    if (write.stale) *reinterpret_cast<Word*>(write.slot) = *write.stale;
  }
}

}  // namespace blockgraph::detail
