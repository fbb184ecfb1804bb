#include "blockgraph/lazy/members/module_regions.h"

#include <bit>

#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/platform/classes.h"
#include "blockgraph/scope/platform/containers.h"

namespace blockgraph::detail {
namespace {

using torch::nn::Module;

template <class T>
std::byte* end_of(T& object) {
  return reinterpret_cast<std::byte*>(&object) + sizeof(T);
}

template <class T>
std::span<Word> words_of(T& object) {
  return {reinterpret_cast<Word*>(&object), sizeof(T) / sizeof(Word)};
}

std::span<Word> words_between(void* begin, void* end) {
  return {static_cast<Word*>(begin),
          static_cast<size_t>(static_cast<std::byte*>(end) - static_cast<std::byte*>(begin)) /
              sizeof(Word)};
}

/// The module that `words` start with a shared_ptr or a holder of, if they do.
std::shared_ptr<Module> module_at(std::span<const Word> words) {
  void* object = words.size() < 2 ? nullptr : cast_to(typeid(Module), object_at(words[0]));
  if (object == nullptr) return nullptr;
  // Stale words may pair a module that is gone with a control block that is another's by now.
  const auto owned = shared_object_at(words[1]);
  if (!owned || object_at(owned->start).start != object_at(words[0]).start) return nullptr;
  return static_cast<Module*>(object)->weak_from_this().lock();
}

}  // namespace

bool add_regions(const std::shared_ptr<Module>& module, int owner, std::vector<Region>& regions) {
  module->name();  // Its first call writes to the module, which a guard would take for a change.
  const Module& object = *module;
  const bool is_users = !std::string_view(typeid(object).name()).starts_with("N5torch2nn");
  regions.push_back({words_of(*module), owner});
  std::byte* end = end_of_allocation(module, typeid(object), dynamic_cast<const void*>(&object));
  if (end != nullptr) {
    for (const auto words : {words_between(dynamic_cast<void*>(module.get()), module.get()),
                             words_between(end_of(*module), end)}) {
      if (!words.empty())
        regions.push_back({.words = words,
                           .owner = owner,
                           .search = true,
                           .follow = is_users,
                           .holds_modules = is_users || !children_of(*module).is_empty()});
    }
  }
  const auto add_values = [&](auto& registry) {
    for (auto& item : registry)
      regions.push_back(
          {.words = words_of(item.value()), .owner = owner, .container = words_of(registry)});
  };
  add_values(parameters_of(*module));
  add_values(buffers_of(*module));
  add_values(children_of(*module));
  return end != nullptr;
}

void add_gradients(std::span<const at::Tensor> tensors, std::vector<Region>& regions) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_leaf() || (!tensor.requires_grad() && !tensor.grad().defined())) continue;
    regions.push_back({.words = words_of(tensor.mutable_grad()),
                       .gradient = true,
                       .keeps = std::make_shared<at::Tensor>(tensor)});
  }
}

void add_unregistered(std::unordered_set<const void*> known, std::vector<Region>& regions) {
  const PageCache pages;
  std::vector<std::shared_ptr<Module>> found;
  // Whether the words start with a pointer to a module, new or known.
  const auto note = [&](std::span<const Word> words) {
    if (known.contains(std::bit_cast<void*>(words[0]))) return true;
    std::shared_ptr<Module> module = module_at(words);
    if (module) found.push_back(module);
    return module != nullptr;
  };
  for (size_t r = 0; r < regions.size(); ++r) {
    const Region region = regions[r];
    for (size_t i = 0; region.holds_modules && i < region.words.size(); ++i) {
      if (note(region.words.subspan(i))) {
        ++i;
        continue;
      }
      const auto first = first_item(region.words.subspan(i));
      if (!first || object_at(*first).type == nullptr) continue;
      const std::span<Word> items = vector_at(region.words.subspan(i));
      // Until its items prove it a vector, this may be memory between or beyond heap blocks.
      std::array<Word, 2> pair{};
      size_t item = 0;
      while (item < items.size() && try_read(std::bit_cast<Word>(&items[item]), pair) && note(pair))
        item += pair.size();
      if (items.empty() || item != items.size()) continue;
      regions.push_back({.words = items,
                         .owner = region.owner,
                         .container = region.words.subspan(i, kVectorWords)});
    }
    while (!found.empty()) {
      const std::shared_ptr<Module> module = std::move(found.back());
      found.pop_back();
      if (!module || !known.insert(module.get()).second) continue;
      const size_t first = regions.size();
      add_regions(module, region.owner, regions);
      regions[first].keeps = module;
      for (const auto& child : children_of(*module)) found.push_back(child.value());
    }
  }
}

}  // namespace blockgraph::detail
