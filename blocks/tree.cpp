#include "blockgraph/blocks/tree.h"

#include <algorithm>
#include <bit>
#include <map>

#include "blockgraph/blocks/imported.h"
#include "blockgraph/lazy/tensor/kept_memory.h"
#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/platform/heap.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using torch::nn::Module;
using Kind = Outline::Kind;

std::string short_class(std::string_view name) {
  name.remove_prefix(name.rfind(':') + 1);
  if (name.size() > 4 && name.ends_with("Impl")) name.remove_suffix(4);
  return std::string(name);
}

Kind kind_of(const std::vector<std::string>& classes) {
  const std::string& name = classes.front();
  if (std::ranges::count(classes, "torch::nn::SequentialImpl") > 0) return Kind::kSequential;
  if (!name.starts_with("torch::nn::")) return Kind::kUser;
  if (name.ends_with("ListImpl") || name.ends_with("DictImpl") || name.ends_with("::Module"))
    return Kind::kContainer;
  const bool in_header =
      name.find("BatchNorm") != name.npos || name.find("InstanceNorm") != name.npos;
  return in_header ? Kind::kHeaderLeaf : Kind::kCompiled;
}

/// libtorch's layers that call their dropouts in another order than they register them.
std::vector<std::string_view> call_order_of(std::string_view class_name) {
  if (class_name == "torch::nn::TransformerEncoderLayerImpl")
    return {"dropout1", "dropout", "dropout2"};
  if (class_name == "torch::nn::TransformerDecoderLayerImpl")
    return {"dropout1", "dropout2", "dropout", "dropout3"};
  return {};
}

int64_t count_defined(const TensorDict& registry) {
  return std::count_if(registry.begin(), registry.end(),
                       [](const auto& item) { return item.value().defined(); });
}

/// The configs outlive all that can run the model, such as a Program.
void delete_configs(const std::vector<BlockConfig>* configs) {
  if (std::ranges::any_of(
          *configs, [](const BlockConfig& config) { return config.fast_kernels().has_value(); }))
    release_kept_memory();
  delete configs;
}

/// Checks the tree and counts its blocks, in time linear in the distinct modules.
class Census {
 public:
  struct Size {
    int64_t blocks = 0;
    int depth = 0;
  };

  Size count(Module& module) {
    const auto [entry, is_new] = sizes_.try_emplace(&module);
    if (!is_new && entry->second.blocks == 0) {
      fail(
          "wrap: {} is also one of its own ancestors, so the modules form a cycle. Hold the "
          "ancestor in a plain pointer and do not register it.",
          path());
    }
    Size size = entry->second;
    if (is_new)
      size.blocks = 1 + count_defined(parameters_of(module)) + count_defined(buffers_of(module));
    for (auto& child : children_of(module)) {
      if (!is_new) break;
      names_.push_back(child.key());
      if (!child.value())
        fail("wrap: {} is a null module. Construct it before registering it.", path());
      check_depth(0);
      const Size below = count(*child.value());
      names_.pop_back();
      size = {size.blocks + below.blocks, std::max(size.depth, below.depth + 1)};
      if (size.blocks > Tree::kMaxBlocks) {
        fail("wrap: the model has more than {} blocks, counting a shared one at each of its paths.",
             with_commas(Tree::kMaxBlocks));
      }
    }
    check_depth(size.depth);
    return sizes_[&module] = size;
  }

 private:
  std::string path() const { return fmt::to_string(fmt::join(names_, ".")); }
  void check_depth(int below) const {
    if (std::ssize(names_) + below <= Tree::kMaxDepth) return;
    fail("wrap: the modules under {} are nested more than {} deep.", names_.front(),
         Tree::kMaxDepth);
  }

  std::unordered_map<const Module*, Size> sizes_;
  std::vector<std::string_view> names_;
};

}  // namespace

at::Tensor BlockData::tensor() const {
  const at::Tensor* found =
      (type == BlockType::kParameter ? parameters_of(*module) : buffers_of(*module)).find(name);
  return found != nullptr ? *found : at::Tensor();
}

struct Tree::Builder {
  Tree& tree;
  std::unordered_map<const void*, std::shared_ptr<Identity>> identities;
  std::unordered_map<const std::type_info*, std::vector<std::string>> classes;
  std::map<std::string, int> class_ids;

  /// `block` comes with its name, type, module and place in the outline.
  LabelPtr add(BlockData block, int parent, const void* address, std::string class_name) {
    const int index = static_cast<int>(tree.blocks.size());
    std::shared_ptr<Identity>& identity = identities[address];
    if (!identity) {
      identity = std::make_shared<Identity>(
          Identity{.config = {tree.configs_, &tree.configs_->emplace_back()}, .first = index});
    }
    const ScopePtr outer = parent == kNone ? nullptr : tree.blocks[parent].scope;
    auto label = std::make_shared<const BlockLabel>(
        outer ? join_path(outer->path(), block.name) : "", std::move(class_name), identity->config,
        parent == kNone ? nullptr : tree.modules.labels[tree.blocks[parent].outline]);
    if (!tree.by_path.emplace(label->path, index).second) {
      fail(
          "wrap: {} names two things at once. Give a module's parameters, buffers and children "
          "different names.",
          label->path);
    }
    block.depth = parent == kNone ? 0 : tree.blocks[parent].depth + 1;
    block.end = index + 1;
    block.identity = identity;
    block.id = tree.positions_.emplace_back(index);
    block.scope = std::make_shared<Scope>(outer, label);
    tree.blocks.push_back(std::move(block));
    return label;
  }

  int add_module(const std::shared_ptr<Module>& module, const std::string& name, int parent) {
    module->name();  // Caches the name now, before several threads can trace at once.
    const Module& object = *module;
    const auto [known, is_new] = classes.try_emplace(&typeid(object));
    if (is_new) known->second = classes_of(*module);
    const std::vector<std::string>& names = known->second;
    std::vector<Outline::Block>& outline = tree.modules.outline.blocks;
    const int self = static_cast<int>(tree.blocks.size());
    const int place = static_cast<int>(outline.size());
    const bool is_imported = module->as<ImportedModule>() != nullptr;
    tree.modules.labels.push_back(add({name, BlockType::kModule, module, place}, parent,
                                      module.get(),
                                      is_imported ? module->name() : short_class(names.front())));
    tree.modules.paths[module.get()].push_back(place);
    outline.push_back({.name = name,
                       .parent = parent == kNone ? kNone : tree.blocks[parent].outline,
                       .module = tree.blocks[self].identity->first,
                       .kind = is_imported ? Kind::kCompiled : kind_of(names)});
    for (const std::string& class_name : names) {
      const auto [id, first] = class_ids.try_emplace(class_name, class_ids.size());
      if (first) tree.modules.outline.classes.push_back(class_name);
      outline[place].classes.push_back(id->second);
    }

    for (const BlockType type : {BlockType::kParameter, BlockType::kBuffer}) {
      for (auto& item :
           type == BlockType::kParameter ? parameters_of(*module) : buffers_of(*module)) {
        if (!item.value().defined()) continue;
        add({item.key(), type, module, place}, self, item.value().unsafeGetTensorImpl(), "Tensor");
        outline[place].has_tensors = true;
      }
    }
    for (auto& item : children_of(*module)) {
      const int child = add_module(item.value(), item.key(), self);
      outline[place].children.push_back(child);
      outline[place].has_tensors |= outline[child].has_tensors;
    }
    for (const std::string_view child : call_order_of(names.front())) {
      const auto found = tree.by_path.find(join_path(tree.blocks[self].scope->path(), child));
      if (found != tree.by_path.end())
        outline[place].call_order.push_back(tree.blocks[found->second].outline);
    }
    outline[place].end = static_cast<int>(outline.size());
    tree.blocks[self].end = static_cast<int>(tree.blocks.size());
    return place;
  }
};

Tree::Tree(const std::shared_ptr<Module>& root)
    : configs_(new std::vector<BlockConfig>, &delete_configs) {
  if (!root) fail("wrap: the module is null. Construct it first.");
  blocks.reserve(Census().count(*root).blocks);
  configs_->reserve(blocks.capacity());
  gate = Gate::of(root.get());
  Builder{*this}.add_module(root, "", kNone);
  find_buffer_members();
}

void Tree::find_buffer_members() {
  for (int b = 0; b < std::ssize(blocks); ++b) {
    const BlockData& block = blocks[b];
    // The layers of libtorch write to their buffers in place.
    if (block.identity->first != b || block.type != BlockType::kBuffer ||
        modules.outline.blocks[block.outline].kind != Outline::Kind::kUser)
      continue;
    const at::Tensor buffer = block.tensor();
    // The members come before any stale words in the rest of the module's heap block.
    for (const std::span<Word> words : own_words(block.module)) {
      const auto word = std::ranges::find(words, word_of(buffer));
      if (word == words.end()) continue;
      buffer_members.push_back({b, &*word, WeakTensor(buffer.getIntrusivePtr())});
      break;
    }
  }
}

void Tree::require_unchanged(std::string_view operation, int root) const {
  for (int b = root; b < blocks[root].end; ++b) {
    const BlockData& block = blocks[b];
    if (block.type != BlockType::kModule) continue;
    int64_t tensors =
        count_defined(parameters_of(*block.module)) + count_defined(buffers_of(*block.module));
    size_t children = 0;
    bool same = true;
    for (int part = b + 1; part < block.end; part = blocks[part].end) {
      if (blocks[part].type != BlockType::kModule) {
        same &= blocks[part].tensor().defined();
        --tensors;
        continue;
      }
      const auto* child = children_of(*block.module).find(blocks[part].name);
      same &= child != nullptr && *child == blocks[part].module;
      ++children;
    }
    if (!same || tensors != 0 || children != children_of(*block.module).size()) {
      fail(
          "{}: {} has registered, replaced or removed something since it was wrapped. Wrap the "
          "model again.",
          operation, display_path(*block.scope));
    }
  }
}

ModelTensors Tree::tensors(int root) const {
  ModelTensors found;
  for (int b = root; b < blocks[root].end; ++b) {
    const BlockData& block = blocks[b];
    const at::Tensor tensor = block.type != BlockType::kModule ? block.tensor() : at::Tensor();
    if (!tensor.defined()) continue;
    const auto [entry, is_new] = found.try_emplace(tensor.unsafeGetTensorImpl(), tensor);
    if (is_new) {
      ModelTensor& facts = entry->second;
      facts.role = block.type == BlockType::kParameter ? Role::kParameter : Role::kBuffer;
      facts.name = block.scope->path();
      facts.builder = block.identity->builder;
      facts.scope = block.scope;
    }
    std::vector<int>& owners = entry->second.owners;
    if (owners.empty() || owners.back() != block.outline) owners.push_back(block.outline);
  }
  return found;
}

ModelView Tree::view(std::string_view operation, int root) const {
  require_unchanged(operation, root);
  ModelView view{
      .index = &modules, .tensors = tensors(root), .hooks = hooks(), .attachments = attachments()};
  if (const auto cause = heap_blindness()) view.blindness = *cause;
  for (int b = root; b < blocks[root].end; ++b) {
    const BlockData& block = blocks[b];
    if (block.identity->first != b && block.identity->first >= root) continue;
    if (block.type != BlockType::kModule) {
      view.registered.push_back(block.tensor());
      continue;
    }
    view.modules.emplace_back(block.module, block.outline);
    if (!view.blindness && own_words(block.module).empty()) {
      view.blindness = fmt::format("{} was not made by a holder, make_shared or the standard new",
                                   display_path(*block.scope));
    }
  }
  return view;
}

bool Tree::mixes_kernels() const {
  return std::ranges::any_of(*configs_, [&](const BlockConfig& config) {
    return config.fast_kernels() && config.fast_kernels() != configs_->front().fast_kernels();
  });
}

bool Tree::has_checkpoint_flags() const {
  return std::ranges::any_of(*configs_, [](const BlockConfig& config) {
    return config.activation_checkpointing().has_value();
  });
}

}  // namespace blockgraph::detail
