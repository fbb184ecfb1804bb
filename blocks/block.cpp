#include "blockgraph/blocks/block.h"

#include <algorithm>
#include <numeric>
#include <ostream>
#include <unordered_set>

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::BlockData;
using detail::BlockHooks;
using detail::Tree;

const BlockData& data_of(const Block& block) {
  return Tree::of(block).blocks[Tree::index_of(block)];
}

std::string_view type_name(BlockType type) {
  constexpr std::array kNames{"MODULE", "PARAMETER", "BUFFER"};
  return kNames.at(static_cast<size_t>(type));
}

void require_module(const Block& block, std::string_view operation) {
  if (block.type() == BlockType::kModule) return;
  detail::fail("{}: {} is a {}, and only a module has children, parameters and buffers.", operation,
               block.path(), block.type() == BlockType::kParameter ? "parameter" : "buffer");
}

void require_tensor(const Block& block, std::string_view operation) {
  if (block.type() != BlockType::kModule) return;
  detail::fail("{}: {} is a module, and only a parameter or a buffer has a lazy origin.", operation,
               detail::display_path(*block.scope()));
}

/// The blocks of one type in and below `block`, each module or tensor once.
std::vector<Block> distinct(const Block& block, BlockType type, bool recurse) {
  const std::vector<BlockData>& blocks = Tree::of(block).blocks;
  std::unordered_set<const detail::Identity*> seen;
  std::vector<Block> found;
  const int self = Tree::index_of(block);
  for (int b = self; b < blocks[self].end; b = recurse || b == self ? b + 1 : blocks[b].end) {
    if (blocks[b].type == type && seen.insert(blocks[b].identity.get()).second)
      found.push_back(Tree::sibling(block, b));
  }
  return found;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t swapped = diagonal + size_t{letter != b[j - 1]};
      diagonal = std::exchange(row[j], std::min({swapped, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

/// The path below `block` that is most like `path`. One that only lacks its first parts wins.
std::string_view nearest_path(const Block& block, std::string_view path) {
  constexpr size_t kMaxCompared = 256;
  path = path.substr(0, kMaxCompared);
  const size_t prefix = block.path().empty() ? 0 : block.path().size() + 1;
  const std::string suffix = fmt::format(".{}", path);
  std::string_view best;
  size_t least = std::numeric_limits<size_t>::max();
  for (int b = Tree::index_of(block) + 1; b < data_of(block).end; ++b) {
    const auto other = std::string_view(Tree::of(block).blocks[b].scope->path()).substr(prefix);
    if (other.ends_with(suffix) && least > 1) std::tie(best, least) = std::pair(other, 1);
    if (std::max(other.size(), path.size()) - std::min(other.size(), path.size()) >= least)
      continue;
    const size_t distance = edit_distance(path, other.substr(0, kMaxCompared));
    if (distance < least) std::tie(best, least) = std::pair(other, distance);
  }
  return best;
}

}  // namespace

Block::Block(const std::shared_ptr<torch::nn::Module>& root)
    : tree_(std::make_shared<Tree>(root)) {}

const std::string& Block::name() const { return data_of(*this).name; }
std::string Block::name_prefix() const { return path().substr(0, path().size() - name().size()); }
const std::string& Block::path() const { return scope()->path(); }
const std::string& Block::class_name() const { return scope()->class_name(); }
BlockType Block::type() const { return data_of(*this).type; }
BlockConfig& Block::config() const { return *data_of(*this).identity->config; }
const ScopePtr& Block::scope() const { return data_of(*this).scope; }

Origin Block::origin() const {
  if (type() == BlockType::kModule) return {.module = data_of(*this).module};
  return {.tensor = data_of(*this).tensor()};
}

Block Block::operator[](std::string_view path) const {
  if (path.empty()) return *this;
  require_module(*this, fmt::format("block \"{}\"", path));
  const auto found = tree_->by_path.find(detail::join_path(this->path(), path));
  if (found != tree_->by_path.end()) return Tree::sibling(*this, found->second);
  const std::string_view nearest = nearest_path(*this, path);
  detail::fail(
      "{} has no block \"{}\". {}", detail::display_path(*scope()), path,
      nearest.empty() ? "It has none at all." : fmt::format("Did you mean \"{}\"?", nearest));
}

std::vector<Block> Block::children() const {
  require_module(*this, "children");
  std::vector<Block> found;
  for (int b = Tree::index_of(*this) + 1; b < data_of(*this).end; b = tree_->blocks[b].end) {
    if (tree_->blocks[b].type == BlockType::kModule) found.push_back(Tree::sibling(*this, b));
  }
  return found;
}

std::vector<Block> Block::modules() const {
  require_module(*this, "modules");
  return distinct(*this, BlockType::kModule, true);
}

std::vector<Block> Block::parameters(bool recurse) const {
  require_module(*this, "parameters");
  return distinct(*this, BlockType::kParameter, recurse);
}

std::vector<Block> Block::buffers(bool recurse) const {
  require_module(*this, "buffers");
  return distinct(*this, BlockType::kBuffer, recurse);
}

at::Tensor Block::lazy_origin() const {
  require_tensor(*this, "lazy_origin");
  if (detail::Recorder* recorder = detail::Recorder::current())
    return recorder->stand_in(origin().tensor);
  at::Tensor live = detail::live_stand_in(origin().tensor);
  if (!live.defined()) {
    detail::fail(
        "lazy_origin: {} has one only inside a trace or a call of the wrapped model. Outside, use "
        "origin().",
        path());
  }
  return live;
}

void Block::set_lazy_origin_builder(std::function<at::Tensor(const at::Tensor&)> builder) const {
  require_tensor(*this, "set_lazy_origin_builder");
  auto& kept = data_of(*this).identity->builder;
  tree_->builders += int{builder != nullptr} - int{kept != nullptr};
  kept = std::move(builder);
}

std::string Block::to_string(std::optional<int> depth) const {
  if (depth && *depth < 0)
    detail::fail("to_string: the depth is {}, and cannot be negative.", *depth);
  const BlockData& top = data_of(*this);
  std::string text;
  for (int b = Tree::index_of(*this); b < top.end;) {
    const BlockData& block = tree_->blocks[b];
    const int level = block.depth - top.depth;
    text += fmt::format("{:{}}({}:{}:{})", "", 2 * level, block.scope->path(),
                        block.scope->class_name(), type_name(block.type));
    if (block.type != BlockType::kModule && block.tensor().defined())
      text += " " + TensorType::of(block.tensor()).to_string();
    if (const std::string config = detail::config_text(*block.identity->config); !config.empty())
      text += ' ' + config;
    if (block.identity->builder) text += " builder";
    const BlockHooks& hooks = block.identity->hooks;
    if (!hooks.before.empty()) text += fmt::format(" forward_pre_hooks={}", hooks.before.size());
    if (!hooks.after.empty()) text += fmt::format(" forward_hooks={}", hooks.after.size());
    if (block.identity->first != b)
      text += " same as " + tree_->blocks[block.identity->first].scope->path();
    const bool folded = level == depth && block.end > b + 1;
    text += folded ? " ...\n" : "\n";
    b = folded ? block.end : b + 1;
  }
  return text;
}

std::ostream& operator<<(std::ostream& stream, const Block& block) {
  return stream << block.to_string();
}

}  // namespace blockgraph
