#include "blockgraph/scope/platform/containers.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <ranges>
#include <string>
#include <unordered_map>
#include <vector>

#include "blockgraph/scope/platform/classes.h"
#include "blockgraph/scope/platform/heap.h"

namespace blockgraph::detail {
namespace {

using Words = std::span<const Word>;

constexpr size_t kMaxElementWords = 1 << 16;
constexpr size_t kMaxEntries = 256;

const std::string& name_of_class(const std::type_info& type) {
  thread_local std::unordered_map<const std::type_info*, std::string> names;
  const auto [name, is_new] = names.try_emplace(&type);
  if (is_new) name->second = c10::demangle(type.name());
  return name->second;
}

/// A control block has a vtable and two counts. Its `third` word begins the object itself, or is
/// the pointer to delete.
std::optional<SharedObject> object_of_control(const std::type_info& type, Word control,
                                              Word third) {
  const std::string_view name = type.name();
  if (name.starts_with("St23_Sp_counted_ptr_inplace"))
    return SharedObject{&type, control, control + 2 * sizeof(Word)};
  if (name.find("_Sp_counted_") == name.npos) return std::nullopt;
  return SharedObject{&type, third, third};
}

uint8_t byte_at(Word address) {
  return word_at(address).value_or(0) >> (address % sizeof(Word) * CHAR_BIT);
}

/// A vector<bool>: its begin and its end, each a word and a bit in that, and its capacity's end.
void add_bits(Words words, AddBlock add) {
  constexpr uint32_t kBits = sizeof(Word) * CHAR_BIT;
  if (words.size() < 5 || static_cast<uint32_t>(words[1]) != 0 || words[2] < words[0] ||
      static_cast<uint32_t>(words[3]) >= kBits || words[4] < words[2])
    return;
  if (fits_block(words[0], words[4] - words[0])) add(words[0], words[4] - words[0]);
}

/// The text, its length and its capacity. A short one lies in the string itself.
void add_string(Words words, AddBlock add) {
  constexpr size_t kShort = 15;
  if (words.size() < 3 || words[2] <= kShort || words[2] >= kMaxFollowedBlockBytes ||
      words[1] > words[2] || !fits_block(words[0], words[2] + 1))
    return;
  // Freeing a block writes pointers, with their zero bytes, over its start.
  size_t length = 0;
  while (length <= words[1] && byte_at(words[0] + length) != 0) ++length;
  if (length == words[1]) add(words[0], length);
}

/// The root, the two outermost nodes and the size, after a word for the colour. A node has a
/// colour, a parent and two children, and the root's parent is the map.
void add_tree(Word here, Words words, AddBlock add) {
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
void add_hash_table(Word here, Words words, AddBlock add) {
  if (words.size() < 4 || words[3] > kMaxEntries ||
      words[1] > kMaxFollowedBlockBytes / sizeof(Word))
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

}  // namespace

std::optional<SharedObject> shared_object_at(Word control) {
  const std::type_info* type = object_at(control).type;
  const auto head = type != nullptr ? head_at(control) : std::nullopt;
  if (!head || static_cast<int32_t>((*head)[1]) <= 0) return std::nullopt;
  return object_of_control(*type, control, (*head)[2]);
}

std::byte* end_of_allocation(const std::shared_ptr<const void>& owner, const std::type_info& type,
                             const void* start) {
  struct Layout {
    const void* object;
    const Word* control;
  } layout{};
  static_assert(sizeof(layout) == sizeof(owner));
  std::memcpy(&layout, static_cast<const void*>(&owner), sizeof(layout));
  if (layout.control == nullptr) return nullptr;
  const auto address = std::bit_cast<Word>(layout.control);
  // The vtable is preceded by the class's type_info.
  const auto& control_type =
      **(std::bit_cast<const std::type_info* const*>(first_word(layout.control)) - 1);
  const auto owned = object_of_control(control_type, address, first_word(layout.control + 2));
  if (!owned) return nullptr;
  const std::string& control = name_of_class(control_type);
  const bool in_place = control.starts_with("std::_Sp_counted_ptr_inplace<" + name_of_class(type) +
                                            ", std::allocator<");
  const bool deleted = control.starts_with("std::_Sp_counted_ptr<") ||
                       (control.starts_with("std::_Sp_counted_deleter<") &&
                        control.find("*, std::default_delete<") != control.npos);
  const bool is_it = deleted && (owned->start == std::bit_cast<Word>(start) ||
                                 object_at(owned->start).start == start);
  if (!in_place && !is_it) return nullptr;
  auto* block = std::bit_cast<std::byte*>(in_place ? owned->block : std::bit_cast<Word>(start));
  const size_t bytes = bytes_from_new(block);
  return bytes == 0 ? nullptr : block + bytes;
}

std::optional<Word> first_item(std::span<const Word> words) {
  Word first = 0;
  const bool ascending = words.size() >= kVectorWords && words[0] < words[1] &&
                         words[1] <= words[2] &&
                         words[2] - words[0] <= kMaxElementWords * sizeof(Word);
  return ascending && try_read(words[0], {&first, 1}) ? std::optional(first) : std::nullopt;
}

std::span<Word> vector_at(std::span<const Word> words) {
  if (!first_item(words)) return {};
  const Word begin = words[0];
  const Word end = words[1];
  constexpr Word kPage = 4096;
  for (Word page = (begin / kPage + 1) * kPage; page < end; page += kPage) {
    if (!word_at(page)) return {};
  }
  return {std::bit_cast<Word*>(begin), (end - begin + sizeof(Word) - 1) / sizeof(Word)};
}

bool is_empty_vector(std::span<const Word> words) {
  if (words.size() < kVectorWords || words[0] != words[1]) return false;
  return words[0] == 0 ? words[2] == 0 : could_be_address(words[0]) && words[2] > words[0];
}

bool owns_its_block(std::span<const Word> words) {
  return words[2] > words[0] && fits_block(words[0], words[2] - words[0]);
}

void for_each_owned_block(Word here, std::span<const Word> words, AddBlock add) {
  add_bits(words, add);
  add_string(words, add);
  add_tree(here, words, add);
  add_hash_table(here, words, add);
}

}  // namespace blockgraph::detail
