#include "blockgraph/lazy/members/module_regions.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <malloc.h>

#include <bit>
#include <cstring>
#include <unordered_map>

#include "blockgraph/scope/call_stack.h"

namespace blockgraph::detail {
namespace {

using torch::nn::Module;

// An explicit instantiation may name private members, and so hands them to these friends.
template <auto kParameters, auto kBuffers, auto kChildren>
struct Registries {
  friend TensorDict& parameter_registry(Module& module) { return module.*kParameters; }
  friend TensorDict& buffer_registry(Module& module) { return module.*kBuffers; }
  friend ModuleDict& child_registry(Module& module) { return module.*kChildren; }
};
TensorDict& parameter_registry(Module& module);
TensorDict& buffer_registry(Module& module);
ModuleDict& child_registry(Module& module);
template struct Registries<&Module::parameters_, &Module::buffers_, &Module::children_>;

void add_class(const std::type_info& type, std::vector<std::string>& classes) {
  std::string name = plain_name(c10::demangle(type.name()));
  if (!classes.empty() && (name == "torch::nn::Module" || name == "torch::nn::Cloneable")) return;
  if (!name.starts_with("std::")) classes.push_back(std::move(name));
  if (const auto* single = dynamic_cast<const abi::__si_class_type_info*>(&type)) {
    add_class(*single->__base_type, classes);
  } else if (const auto* several = dynamic_cast<const abi::__vmi_class_type_info*>(&type)) {
    for (const auto& base : std::span(&several->__base_info[0], several->__base_count)) {
      add_class(*base.__base_type, classes);
    }
  }
}

/// False if the program has replaced operator new with one whose blocks malloc may not know.
bool new_is_malloc() {
  Dl_info of_new{};
  Dl_info of_size{};
  dladdr(dlsym(RTLD_DEFAULT, "_Znwm"), &of_new);
  dladdr(dlsym(RTLD_DEFAULT, "malloc_usable_size"), &of_size);
  return of_new.dli_fbase == of_size.dli_fbase ||
         (of_new.dli_fname != nullptr && std::strstr(of_new.dli_fname, "libstdc++") != nullptr);
}

template <class T>
std::byte* end_of(T& object) {
  return reinterpret_cast<std::byte*>(&object) + sizeof(T);
}

/// Where the heap block that holds the module ends; null unless the shared_ptr's control block
/// shows that a plain `new` or make_shared made it. The size of the class is not known otherwise.
std::byte* end_of_allocation(const std::shared_ptr<Module>& module) {
  static const bool usable = new_is_malloc();
  struct Layout {
    void* object;
    std::_Sp_counted_base<>* control;
  } layout{};
  static_assert(sizeof(layout) == sizeof(module));
  std::memcpy(&layout, static_cast<const void*>(&module), sizeof(layout));
  if (!usable || layout.control == nullptr) return nullptr;

  thread_local std::unordered_map<const std::type_info*, std::string> names;
  const auto name_of = [](const auto& object) -> const std::string& {
    const auto [name, is_new] = names.try_emplace(&typeid(object));
    if (is_new) name->second = c10::demangle(typeid(object).name());
    return name->second;
  };
  const std::string& control = name_of(*layout.control);
  const Module& object = *module;
  const std::string& type = name_of(object);
  void* block = nullptr;
  if (control.starts_with("std::_Sp_counted_ptr<") ||
      (control.starts_with("std::_Sp_counted_deleter<") &&
       control.find("*, std::default_delete<") != control.npos)) {
    // These keep the pointer that they will delete right after their counts.
    const Word owned = first_word(end_of(*layout.control));
    void* start = dynamic_cast<void*>(module.get());
    if (owned == std::bit_cast<Word>(start) || object_at(owned).start == start) block = start;
  }
  if (control.starts_with("std::_Sp_counted_ptr_inplace<" + type + ", std::allocator<"))
    block = layout.control;
  return block == nullptr ? nullptr : static_cast<std::byte*>(block) + malloc_usable_size(block);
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
  auto [type, object] = words.size() < 2 ? Object() : object_at(words[0]);
  // The cast that a catch clause makes, which needs no static type.
  if (type == nullptr || !typeid(Module).__do_catch(type, &object, 1)) return nullptr;
  // Stale words may pair a module that is gone with a control block that is another's by now.
  const auto owned = shared_object_at(words[1]);
  if (!owned || object_at(owned->start).start != object_at(words[0]).start) return nullptr;
  return static_cast<Module*>(object)->weak_from_this().lock();
}

}  // namespace

TensorDict& parameters_of(Module& module) { return parameter_registry(module); }
TensorDict& buffers_of(Module& module) { return buffer_registry(module); }
ModuleDict& children_of(Module& module) { return child_registry(module); }

std::vector<std::string> classes_of(const Module& module) {
  std::vector<std::string> classes;
  add_class(typeid(module), classes);
  return classes;
}

bool add_regions(const std::shared_ptr<Module>& module, int owner, std::vector<Region>& regions) {
  module->name();  // Its first call writes to the module, which a guard would take for a change.
  const Module& object = *module;
  const bool is_users = !std::string_view(typeid(object).name()).starts_with("N5torch2nn");
  regions.push_back({words_of(*module), owner});
  std::byte* end = end_of_allocation(module);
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
