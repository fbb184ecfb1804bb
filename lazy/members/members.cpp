#include "blockgraph/lazy/members/members.h"

#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/platform/classes.h"

namespace blockgraph::detail {
namespace {

using torch::nn::Module;
static_assert(sizeof(at::Tensor) == sizeof(Word), "a Tensor is taken to be one pointer");

// These limit what is watched behind the members, but for vectors of tensors.
constexpr size_t kMaxBlocks = 4096;
constexpr size_t kMaxBlockBytes = size_t{32} << 10;

std::span<Word> span_of(void* a, void* b) { return {static_cast<Word*>(a), static_cast<Word*>(b)}; }
std::span<Word> words_of(auto& object) { return span_of(&object, &object + 1); }

/// Whether a control block's object changes by itself, and has no say in what forward computes.
bool is_machinery(const std::type_info& control) {
  const std::string name = c10::demangle(control.name());
  return std::ranges::any_of(
      std::array{"blockgraph::", "c10", "spdlog::", "torch::autograd::", "torch::jit::"},
      [&](const char* each) { return name.substr(name.find('<') + 1).starts_with(each); });
}

}  // namespace

std::vector<std::span<Word>> own_words(const std::shared_ptr<Module>& module) {
  Module& base = *module;
  std::byte* end = end_of_allocation(module, typeid(base), dynamic_cast<void*>(&base));
  if (end == nullptr) return {};
  return {span_of(dynamic_cast<void*>(&base), &base),
          span_of(std::to_address(words_of(base).end()), end)};
}

std::optional<at::Tensor> tensor_at(Word word) {
  static const at::Tensor* const sample = new at::Tensor(lazy_tensor({}));
  static const bool in_blocks = fits_block(word_of(*sample), sizeof(at::TensorImpl));
  // A TensorImpl and a StorageImpl begin with a vtable and two reference counts.
  const auto is_live = [](const std::optional<Head>& head, const void* like) {
    const auto is_count = [](uint32_t count) { return count > 0 && count < (1 << 20); };
    return head && (*head)[0] == first_word(like) && is_count((*head)[1]) &&
           is_count((*head)[1] >> 32);
  };
  const auto head = read_at<Head>(word);
  if (!is_live(head, sample->unsafeGetTensorImpl()) ||
      (in_blocks && !fits_block(word, sizeof(at::TensorImpl))) ||
      !is_live(read_at<Head>((*head)[2]), sample->storage().unsafeGetStorageImpl()))
    return std::nullopt;
  using Pointer = c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(std::bit_cast<at::TensorImpl*>(word)));
}

Members::Members(const Modules& modules, std::vector<at::Tensor> known, bool follows)
    : follows_(follows) {
  for (const at::Tensor& tensor : std::exchange(known, {}))
    pinned_[word_of(tensor)].tensor = tensor;
  pinned_[word_of({})];
  for (const auto& [module, owner] : modules) add_module(module, owner);
  for (size_t r = 0; follows && r < regions_.size(); ++r) search(r);
  for (auto& [word, pinned] : pinned_) pinned.references = pinned.tensor.use_count();
}

void Members::add(const Region& region) {
  regions_.emplace_back(region).before.assign(region.words.begin(), region.words.end());
}

void Members::add_module(const std::shared_ptr<Module>& module, int owner) {
  Module& base = *module;
  if (!seen_.insert(std::bit_cast<Word>(dynamic_cast<void*>(&base))).second) return;
  modules_.push_back(module);
  base.name();  // Its first call writes to the module.
  const size_t first = regions_.size();
  add({words_of(base), owner});
  const auto add_entries = [&](auto& registry) {
    for (auto& item : registry)
      add({words_of(item.value()), owner, Kind::kBase, false, words_of(registry), first});
  };
  add_entries(parameters_of(base));
  add_entries(buffers_of(base));
  add_entries(children_of(base));
  const bool is_users = !std::string_view(typeid(base).name()).starts_with("N5torch2nn");
  for (const std::span<Word> words : own_words(module))
    add({words, owner, Kind::kMembers, is_users});
}

void Members::add_block(const Region& from, Word address, size_t bytes, Word control) {
  if (!from.is_users || bytes > kMaxBlockBytes || seen_.size() >= modules_.size() + kMaxBlocks ||
      !seen_.insert(address).second)
    return;
  std::vector<Word> before(bytes / sizeof(Word));
  if (!read_through_kernel(address, before)) return;
  const std::span words(std::bit_cast<Word*>(address), before.size());
  regions_.push_back({words, from.owner, Kind::kBehind, true, {}, 0, control, std::move(before)});
}

/// A shared_ptr is a pointer into an object, and that object's control block.
bool Members::add_shared(const Region& from, Words words) {
  const auto object = words.size() < 2 ? std::nullopt : shared_object_at(words[1]);
  if (!object) return false;
  const auto [type, start] = object_at(words[0]);
  // Stale words may pair a module that is gone with a control block that is another's by now.
  if (type != nullptr && from.kind == Kind::kMembers && object_at(object->start).second == start) {
    auto* module =
        static_cast<Module*>(cast_to(typeid(Module), *type, std::bit_cast<void*>(start)));
    if (const auto held = module != nullptr ? module->weak_from_this().lock() : nullptr)
      add_module(held, from.owner);
  }
  const Word end = object->block + block_bytes(object->block);
  if (object->start <= words[0] && words[0] < end && !is_machinery(*object->control_type))
    add_block(from, object->start, end - object->start, words[1]);
  return true;
}

bool Members::add_vector(size_t from, size_t i) {
  const Region& region = regions_[from];
  const Words words = Words(region.before).subspan(i);
  const auto items = vectors_.contains(&region.words[i]) ? std::span<Word>() : vector_at(words);
  // Three ascending pointers can be much else, so they must span tensors or a heap block.
  const bool owns_block =
      region.is_users && !items.empty() && fits_block(words[0], words[2] - words[0]);
  if (region.kind == Kind::kBehind || is_poisoned(items)) {
    if (owns_block) add_block(region, words[0], items.size_bytes());
    return owns_block;
  }
  if (items.empty() || ((!owns_block || items.size_bytes() > kMaxBlockBytes) &&
                        !std::ranges::all_of(items, [&](Word item) { return pin(item); })))
    return false;
  vectors_[&region.words[i]] = regions_.size();
  add({items, region.owner, Kind::kMembers, region.is_users, region.words.subspan(i, kVectorWords),
       from});
  return true;
}

void Members::search(size_t from) {
  const Region& region = regions_[from];
  const Words words = region.before;
  // The children of a module that the model has not registered are found through their entries.
  if (region.kind == Kind::kBase && words.size() == 2 && !seen_.contains(words[0]))
    add_shared({.owner = region.owner, .kind = Kind::kMembers}, words);
  for (size_t i = 0; region.kind != Kind::kBase && i < words.size(); ++i) {
    const bool is_pointer = region.kind == Kind::kBehind
                                ? read_at<Word>(words[i]).has_value()
                                : !pin(words[i]) && heads_.contains(words[i]);
    if (!is_pointer || seen_.contains(words[i])) continue;
    if (add_vector(from, i)) {
      i += kVectorWords - 1;
    } else if (add_shared(region, words.subspan(i))) {
      ++i;
    } else if (region.is_users) {
      std::vector<Word> blocks =
          blocks_owned_at(std::bit_cast<Word>(&region.words[i]), words.subspan(i));
      const std::type_info* type = object_at(words[i]).first;
      if (type != nullptr &&
          std::string_view(type->name()).starts_with("N5torch2nn15AnyModuleHolder"))
        blocks = {words[i]};
      for (const Word block : blocks) add_block(region, block, block_bytes(block));
    }
  }
}

bool Members::pin(Word word) {
  const auto head =
      pinned_.contains(word) || heads_.contains(word) ? std::nullopt : read_at<Head>(word);
  if (auto tensor = head ? tensor_at(word) : std::nullopt)
    pinned_[word].tensor = std::move(*tensor);
  if (head && !pinned_.contains(word)) heads_[word] = *head;
  return pinned_.contains(word);
}

void Members::for_each_member(c10::function_ref<void(const at::Tensor&, int)> visit) const {
  for (const Region& region : regions_) {
    for (const Word word : region.kind == Kind::kMembers ? Words(region.before) : Words()) {
      const auto pinned = pinned_.find(word);
      if (pinned != pinned_.end() && pinned->second.tensor.defined())
        visit(pinned->second.tensor, region.owner);
    }
  }
}

std::vector<std::vector<Word>> Members::read_all() const {
  std::vector<std::vector<Word>> all(regions_.size());
  for (size_t r = 0; r < regions_.size(); ++r) {
    const Region& region = regions_[r];
    if (const Region& parent = regions_[region.parent]; !region.container.empty()) {
      const Word* was = &parent.before[region.container.data() - parent.words.data()];
      if (all[region.parent].empty() ||
          !std::equal(region.container.begin(), region.container.end(), was))
        continue;
    }
    all[r].resize(region.words.size());
    if (region.kind != Kind::kBehind) std::ranges::copy(region.words, all[r].begin());
    if (region.kind == Kind::kBehind)
      read_through_kernel(std::bit_cast<Word>(region.words.data()), all[r]);
  }
  return all;
}

std::optional<int> Members::find_loss(const std::unordered_set<Word>& tensors) const {
  for (size_t r = 0; const std::vector<Word>& now : read_all()) {
    const Region& region = regions_[r++];
    for (size_t i = 0; i < region.before.size(); ++i) {
      if ((now.empty() || now[i] != region.before[i]) && tensors.contains(region.before[i]))
        return region.owner;
    }
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
