// An empty optional and a block's slack hold stale words, so each kind of owner is known by
// something that those do not keep up. A lone pointer has none, unless its type tells.

#include "blockgraph/lazy/members/pointees.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <ranges>
#include <unordered_set>

#include "blockgraph/lazy/members/members.h"

namespace blockgraph::detail {
namespace {

// Every replay compares all of it.
constexpr size_t kMaxBlocks = 4096;
constexpr size_t kMaxBlockBytes = size_t{32} << 10;
constexpr size_t kMaxPointeeBytes = size_t{1} << 20;
constexpr size_t kMaxEntries = 256;

/// Whether a control block's object changes by itself, and has no say in what forward computes.
bool is_machinery(const std::type_info& control) {
  const std::string name = c10::demangle(control.name());
  const std::string_view object = std::string_view(name).substr(name.find('<') + 1);
  constexpr std::array kNamespaces{"blockgraph::", "c10",
                                   "spdlog::", "torch::autograd::", "torch::jit::"};
  return std::ranges::any_of(kNamespaces,
                             [&](const char* each) { return object.starts_with(each); });
}

uint8_t byte_at(Word address) {
  return word_at(address).value_or(0) >> (address % sizeof(Word) * CHAR_BIT);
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
      const iovec block = found_.blocks_[next];
      const auto view = std::span(found_.words_).subspan(start, block.iov_len / sizeof(Word));
      start += view.size();
      owner_ = found_.owners_[next];
      scan(std::bit_cast<Word>(block.iov_base), std::vector(view.begin(), view.end()), true);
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
      add_bits(rest);
      const Word here = address + i * sizeof(Word);
      add_shared_object(rest);
      add_string(rest);
      add_tree(here, rest);
      add_hash_table(here, rest);
      if (vectors && first_item(rest) && owns_its_block(rest)) add(rest[0], rest[1] - rest[0]);
    }
  }

  void add(Word address, size_t bytes, Word control = 0) {
    if (bytes == 0 || bytes > kMaxBlockBytes || found_.blocks_.size() == kMaxBlocks ||
        found_.words_.size() * sizeof(Word) + bytes > kMaxPointeeBytes ||
        !seen_.insert(address).second || is_watched(address, bytes))
      return;
    std::vector<Word> words((bytes + sizeof(Word) - 1) / sizeof(Word));
    if (!try_read(address, words)) return;
    found_.blocks_.push_back({std::bit_cast<void*>(address), words.size() * sizeof(Word)});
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

  /// A vector<bool>: its begin and its end, each a word and a bit in that, and its capacity's end.
  void add_bits(Words words) {
    constexpr uint32_t kBits = sizeof(Word) * CHAR_BIT;
    if (words.size() < 5 || static_cast<uint32_t>(words[1]) != 0 || words[2] < words[0] ||
        static_cast<uint32_t>(words[3]) >= kBits || words[4] < words[2])
      return;
    if (fits_block(words[0], words[4] - words[0])) add(words[0], words[4] - words[0]);
  }

  /// The text, its length and its capacity. A short one lies in the string itself.
  void add_string(Words words) {
    constexpr size_t kShort = 15;
    if (words.size() < 3 || words[2] <= kShort || words[2] >= kMaxBlockBytes ||
        words[1] > words[2] || !fits_block(words[0], words[2] + 1))
      return;
    // Freeing a block writes pointers, with their zero bytes, over its start.
    size_t length = 0;
    while (length <= words[1] && byte_at(words[0] + length) != 0) ++length;
    if (length == words[1]) add(words[0], length);
  }

  /// The root, the two outermost nodes and the size, after a word for the colour. A node has a
  /// colour, a parent and two children, and the root's parent is the map.
  void add_tree(Word here, Words words) {
    if (words.size() < 4 || words[3] > kMaxEntries) return;
    std::array<Word, 4> node{};
    if (!try_read(words[0], node) || node[1] != here - sizeof(Word)) return;
    std::vector<Word> nodes{words[0]};
    for (size_t next = 0; next < nodes.size() && nodes.size() <= words[3]; ++next) {
      if (!try_read(nodes[next], node)) return;
      std::ranges::copy_if(std::span(node).last(2), std::back_inserter(nodes), std::identity());
    }
    if (nodes.size() != words[3]) return;
    for (const Word entry : nodes) add(entry, block_bytes(entry));
  }

  /// The buckets, their number, the first node and the size. A node starts with the next, and the
  /// first one's bucket points back into the map.
  void add_hash_table(Word here, Words words) {
    if (words.size() < 4 || words[3] > kMaxEntries || words[1] > kMaxBlockBytes / sizeof(Word))
      return;
    const auto points_back = [&](size_t bucket) {
      return word_at(words[0] + bucket * sizeof(Word)) == here + 2 * sizeof(Word);
    };
    if (words[3] == 0 || std::ranges::none_of(std::views::iota(Word{0}, words[1]), points_back))
      return;
    std::vector<Word> nodes;
    for (Word node = words[2]; node != 0 && nodes.size() <= words[3];) {
      nodes.push_back(node);
      if (!try_read(node, {&node, 1})) return;
    }
    if (nodes.size() != words[3]) return;
    for (const Word entry : nodes) add(entry, block_bytes(entry));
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
  for (size_t next = 0, start = 0; next < blocks_.size();) {
    const size_t end = std::min<size_t>(blocks_.size(), next + IOV_MAX);
    const iovec local{&now[start], (now.size() - start) * sizeof(Word)};
    // It stops at a block that is gone, which then differs from its copy.
    process_vm_readv(own_pid(), &local, 1, &blocks_[next], end - next, 0);
    for (; next < end; ++next) {
      const size_t bytes = blocks_[next].iov_len;
      const auto before = std::span(words_).subspan(start, bytes / sizeof(Word));
      const bool same = std::memcmp(&now[start], before.data(), bytes) == 0;
      start += before.size();
      if (same) continue;
      Change& change = found.emplace_back(owners_[next]);
      const auto object = shared_object_at(controls_[next]);
      if (!object || std::bit_cast<void*>(object->start) != blocks_[next].iov_base) return found;
      change.now = {static_cast<Word*>(blocks_[next].iov_base), before.size()};
      change.before = before;
    }
  }
  return found;
}

}  // namespace blockgraph::detail
