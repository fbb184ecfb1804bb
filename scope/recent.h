#pragma once

#include <algorithm>
#include <list>

namespace blockgraph::detail {

/// A cache of a few entries that are searched one by one. Past its capacity, it forgets the entry
/// that was found or added longest ago. An entry stays where it is until then.
template <class Entry>
class Recent {
 public:
  Recent() = default;
  explicit Recent(size_t capacity) : capacity_(capacity) {}

  /// Returns the most recently used entry that `matches`, or null.
  Entry* find(const auto& matches) {
    const auto found = std::ranges::find_if(entries_, matches);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return &*found;
  }
  /// Returns the entry that `matches`, or else adds the one that `make` returns. The capacity must
  /// not be 0.
  Entry& find_or_add(const auto& matches, const auto& make) {
    if (Entry* found = find(matches)) return *found;
    add(make());
    return entries_.front();
  }
  void add(Entry entry) {
    entries_.push_front(std::move(entry));
    set_capacity(capacity_);
  }
  void erase_if(const auto& matches) { entries_.remove_if(matches); }
  void clear() { entries_.clear(); }

  size_t size() const { return entries_.size(); }
  size_t capacity() const { return capacity_; }
  void set_capacity(size_t capacity) {
    capacity_ = capacity;
    while (entries_.size() > capacity_) entries_.pop_back();
  }

 private:
  size_t capacity_ = 16;
  std::list<Entry> entries_;
};

}  // namespace blockgraph::detail
