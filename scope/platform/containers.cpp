#include "blockgraph/scope/platform/containers.h"

#include <c10/util/Type.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <istream>
#include <unordered_map>

namespace blockgraph::detail {
namespace {

constexpr size_t kMaxEntries = 256;
constexpr size_t kMaxWords = size_t{1} << 16;

/// A control block has a vtable and two counts. Its `third` word begins the object itself, or is
/// the pointer to delete.
std::optional<SharedObject> object_of(const std::type_info& type, Word control, Word third) {
  const std::string_view name = type.name();
  if (name.starts_with("St23_Sp_counted_ptr_inplace"))
    return SharedObject{&type, control, control + 2 * sizeof(Word)};
  if (name.find("_Sp_counted_") == name.npos) return std::nullopt;
  return SharedObject{&type, third, third};
}

/// A vector<bool> has a begin and an end, each a word and a bit in that, and its capacity's end.
bool is_bits(Words words) {
  return words.size() >= 5 && static_cast<uint32_t>(words[1]) == 0 && words[0] <= words[2] &&
         static_cast<uint32_t>(words[3]) < 64 && words[2] <= words[4] &&
         fits_block(words[0], words[4] - words[0]);
}

/// A long string has its text, its length and its capacity. Freeing the text writes zeros over it.
bool is_string(Words words) {
  if (words[2] < 16 || words[2] > kMaxWords || words[1] > words[2]) return false;
  std::vector<Word> text(words[1] / sizeof(Word) + 1);
  return fits_block(words[0], words[2] + 1) && read_through_kernel(words[0], text) &&
         strnlen(reinterpret_cast<const char*>(text.data()), words[1] + 1) == words[1];
}

/// A map has its root, its two outermost nodes and its size, after a word for the colour. A node
/// has a colour, a parent and two children, and the root's parent is the map.
std::vector<Word> tree_nodes(Word here, Words words) {
  std::vector<Word> nodes{words[0]};
  for (size_t next = 0; next < nodes.size() && nodes.size() <= words[3]; ++next) {
    const auto node = read_at<std::array<Word, 4>>(nodes[next]);
    if (!node || (next == 0 && (*node)[1] != here - sizeof(Word))) return {};
    std::ranges::copy_if(std::span(*node).last(2), std::back_inserter(nodes), std::identity());
  }
  return nodes;
}

/// A hash table has its buckets, their number, its first node and its size. A node starts with the
/// next, and the first one's bucket points back into the table.
std::vector<Word> hash_nodes(Word here, Words words) {
  std::vector<Word> nodes(words[1] <= kMaxWords ? words[1] : 0);
  if (!read_through_kernel(words[0], nodes) ||
      std::ranges::count(nodes, here + 2 * sizeof(Word)) == 0)
    return {};
  nodes.clear();
  for (Word node = words[2]; node != 0 && nodes.size() <= words[3];
       node = read_at<Word>(node).value_or(0))
    nodes.push_back(node);
  return nodes;
}

}  // namespace

std::pair<const std::type_info*, Word> object_at(Word address) {
  // A vtable follows the offset to the object's start, and a type_info of one of two kinds.
  using Prefix = std::array<Word, 2>;
  const auto prefix = read_at<Prefix>(read_at<Word>(address).value_or(0) - sizeof(Prefix));
  const auto kind = prefix ? read_at<Word>((*prefix)[1]) : std::nullopt;
  if (kind != first_word(&typeid(std::runtime_error)) && kind != first_word(&typeid(std::iostream)))
    return {};
  return {std::bit_cast<const std::type_info*>((*prefix)[1]), address + (*prefix)[0]};
}

std::optional<SharedObject> shared_object_at(Word control) {
  const std::type_info* type = object_at(control).first;
  const auto head = type != nullptr ? read_at<Head>(control) : std::nullopt;
  return head && static_cast<int32_t>((*head)[1]) > 0 ? object_of(*type, control, (*head)[2])
                                                      : std::nullopt;
}

std::byte* end_of_allocation(const std::shared_ptr<const void>& owner, const std::type_info& type,
                             const void* start) {
  const Word control = first_word(reinterpret_cast<const Word*>(&owner) + 1);
  if (control == 0) return nullptr;
  const auto* words = std::bit_cast<const Word*>(control);
  const std::type_info& control_type =
      *std::bit_cast<const std::type_info* const*>(first_word(words))[-1];
  const auto owned = object_of(control_type, control, first_word(words + 2));
  if (!owned) return nullptr;
  thread_local std::unordered_map<const std::type_info*, std::string> names;
  for (const std::type_info* each : {&control_type, &type}) {
    if (!names.contains(each)) names[each] = c10::demangle(each->name());
  }
  const std::string& name = names[&control_type];
  const auto address = std::bit_cast<Word>(start);
  const bool in_place =
      name.starts_with("std::_Sp_counted_ptr_inplace<" + names[&type] + ", std::allocator<");
  const bool deleted = name.starts_with("std::_Sp_counted_ptr<") ||
                       name.find("*, std::default_delete<") != name.npos;
  const bool by_new =
      deleted && (owned->start == address || object_at(owned->start).second == address);
  auto* block = std::bit_cast<std::byte*>(in_place ? control : address);
  const size_t bytes = in_place || by_new ? bytes_from_new(block) : 0;
  return bytes == 0 ? nullptr : block + bytes;
}

std::span<Word> vector_at(Words words) {
  if (words.size() < kVectorWords || words[0] >= words[1] || words[1] > words[2] ||
      words[2] - words[0] > kMaxWords * sizeof(Word))
    return {};
  std::vector<Word> items((words[1] - words[0] + sizeof(Word) - 1) / sizeof(Word));
  if (!read_through_kernel(words[0], items)) return {};
  return {std::bit_cast<Word*>(words[0]), items.size()};
}

bool is_poisoned(Words words) {
  static const auto first_poisoned = reinterpret_cast<void* (*)(const void*, size_t)>(
      dlsym(RTLD_DEFAULT, "__asan_region_is_poisoned"));
  return first_poisoned != nullptr && first_poisoned(words.data(), words.size_bytes()) != nullptr;
}

bool is_empty_vector(Words words) {
  if (words.size() < kVectorWords || words[0] != words[1]) return false;
  return words[0] == 0 ? words[2] == 0 : read_at<Word>(words[0]) && words[2] > words[0];
}

std::vector<Word> blocks_owned_at(Word here, Words words) {
  if (words.size() >= 3 && (is_bits(words) || is_string(words))) return {words[0]};
  if (words.size() < 4 || words[3] == 0 || words[3] > kMaxEntries) return {};
  for (const auto& nodes : {tree_nodes(here, words), hash_nodes(here, words)}) {
    if (nodes.size() == words[3]) return nodes;
  }
  return {};
}

}  // namespace blockgraph::detail
