// An empty optional and a block's slack hold stale words, so each kind of owner is known by
// something that those do not keep up. A lone pointer has none, unless its type tells.

#include "blockgraph/lazy/members/pointees.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "blockgraph/lazy/members/members.h"
#include "blockgraph/scope/platform/classes.h"
#include "blockgraph/scope/platform/containers.h"
#include "blockgraph/scope/platform/heap.h"

namespace blockgraph::detail {
namespace {

// Every replay compares all of it.
constexpr size_t kMaxBlocks = 4096;
constexpr size_t kMaxPointeeBytes = size_t{1} << 20;

/// Whether a control block's object changes by itself, and has no say in what forward computes.
bool is_machinery(const std::type_info& control) {
  const std::string name = c10::demangle(control.name());
  const std::string_view object = std::string_view(name).substr(name.find('<') + 1);
  constexpr std::array kNamespaces{"blockgraph::", "c10",
                                   "spdlog::", "torch::autograd::", "torch::jit::"};
  return std::ranges::any_of(kNamespaces,
                             [&](const char* each) { return object.starts_with(each); });
}

}  // namespace

class Pointees::Search {
 public:
  Search(Pointees& found, std::span<const Region> regions) : found_(found), regions_(regions) {}

  void run() {
    for (const Region& region : regions_) {
      owner_ = region.owner;
      if (region.follow) scan(std::bit_cast<Word>(region.words.data()), region.words, false);
    }
    for (size_t next = 0, start = 0; next < found_.blocks_.size(); ++next) {
      const MemoryRange block = found_.blocks_[next];
      const auto view = std::span(found_.words_).subspan(start, block.bytes / sizeof(Word));
      start += view.size();
      owner_ = found_.owners_[next];
      scan(block.address, std::vector(view.begin(), view.end()), true);
    }
  }

 private:
  using Words = std::span<const Word>;

  /// `words` are, or are a copy of, those at `address`. A region's own vectors are regions already.
  void scan(Word address, Words words, bool vectors) {
    for (size_t i = 0; i < words.size(); ++i) {
      const Words rest = words.subspan(i);
      // Most pointers lead to a child module, which has regions of its own.
      if (is_watched(rest[0], 1) || !head_at(rest[0])) continue;
      add_any_module(rest[0]);
      add_shared_object(rest);
      for_each_owned_block(address + i * sizeof(Word), rest,
                           [&](Word block, size_t bytes) { add(block, bytes); });
      if (vectors && first_item(rest) && owns_its_block(rest)) add(rest[0], rest[1] - rest[0]);
    }
  }

  void add(Word address, size_t bytes, Word control = 0) {
    if (bytes == 0 || bytes > kMaxFollowedBlockBytes || found_.blocks_.size() == kMaxBlocks ||
        found_.words_.size() * sizeof(Word) + bytes > kMaxPointeeBytes ||
        !seen_.insert(address).second || is_watched(address, bytes))
      return;
    std::vector<Word> words((bytes + sizeof(Word) - 1) / sizeof(Word));
    if (!try_read(address, words)) return;
    found_.blocks_.push_back({address, words.size() * sizeof(Word)});
    found_.owners_.push_back(owner_);
    found_.controls_.push_back(control);
    found_.words_.insert(found_.words_.end(), words.begin(), words.end());
  }

  bool is_watched(Word address, size_t bytes) {
    if (watched_.empty()) {
      for (const Region& region : regions_)
        watched_.push_back(std::bit_cast<Word>(region.words.data()));
      std::ranges::sort(watched_);
    }
    const auto first = std::ranges::lower_bound(watched_, address);
    return first != watched_.end() && *first < address + bytes;
  }

  /// A pointer into the object, and its control block.
  void add_shared_object(Words words) {
    const auto object = words.size() < 2 ? std::nullopt : shared_object_at(words[1]);
    if (!object) return;
    const Word end = object->block + block_bytes(object->block);
    if (object->start <= words[0] && words[0] < end &&
        !is_watched(object->start, end - object->start) && !is_machinery(*object->control_type))
      add(object->start, end - object->start, words[1]);
  }

  /// What an AnyModule owns, which is known by its type and holds a shared_ptr to the module.
  void add_any_module(Word holder) {
    const std::type_info* type = object_at(holder).type;
    if (type != nullptr &&
        std::string_view(type->name()).starts_with("N5torch2nn15AnyModuleHolder"))
      add(holder, block_bytes(holder));
  }

  Pointees& found_;
  std::span<const Region> regions_;
  const PageCache pages_;
  int owner_ = 0;
  std::unordered_set<Word> seen_;
  /// Where the regions start, sorted; filled on first need.
  std::vector<Word> watched_;
};

Pointees::Pointees(std::span<const Region> regions) { Search(*this, regions).run(); }

std::optional<int> Pointees::find_change() const {
  const std::vector<Change> all = changes();
  return all.empty() ? std::nullopt : std::optional(all.front().owner);
}

std::vector<Pointees::Change> Pointees::changes() const {
  std::vector<Change> found;
  std::vector<Word> now(words_.size());
  // A block that is gone is not read, and so differs from its copy.
  read_extents(blocks_, now);
  for (size_t next = 0, start = 0; next < blocks_.size(); ++next) {
    const auto [address, bytes] = blocks_[next];
    const auto before = std::span(words_).subspan(start, bytes / sizeof(Word));
    const bool same = std::memcmp(&now[start], before.data(), bytes) == 0;
    start += before.size();
    if (same) continue;
    Change& change = found.emplace_back(owners_[next]);
    const auto object = shared_object_at(controls_[next]);
    if (!object || object->start != address) return found;
    change.now = {std::bit_cast<Word*>(address), before.size()};
    change.before = before;
  }
  return found;
}

}  // namespace blockgraph::detail
