#include "blockgraph/scope/placement/candidates.h"

#include <algorithm>
#include <cctype>
#include <iterator>

namespace blockgraph::detail {
namespace {

using Kind = Outline::Kind;

bool is_letter(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

/// Whether `line` has `word` as a whole identifier, with or without a member's trailing
/// underscore, and followed by one of `then` if that is given.
bool has_word(std::string_view line, std::string_view word, std::string_view then = {}) {
  line = line.substr(0, line.find("//"));
  for (size_t at = line.find(word); at != line.npos; at = line.find(word, at + 1)) {
    std::string_view rest = line.substr(at + word.size());
    if (rest.starts_with('_')) rest.remove_prefix(1);
    const char next = rest.empty() ? ' ' : rest.front();
    if ((at > 0 && is_letter(line[at - 1])) || is_letter(next)) continue;
    if (then.empty() || then.find(next) != then.npos) return true;
  }
  return false;
}

/// "attndrop" for attn_drop, attnDrop and m_attnDrop.
std::string without_style(std::string_view name) {
  if (name.starts_with("m_")) name.remove_prefix(2);
  std::string plain;
  for (const char c : name) {
    if (c != '_') plain += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return plain;
}

/// As `has_word`, in any style of naming.
bool has_name(std::string_view line, std::string_view name, std::string_view then) {
  if (has_word(line, name, then)) return true;
  const std::string wanted = without_style(name);
  for (std::string_view rest = line; !rest.empty();) {
    const size_t length = std::ranges::find_if_not(rest, is_letter) - rest.begin();
    const std::string_view word = rest.substr(0, length);
    // A word that begins with a capital is a class, as in nn::ReLU()(x).
    if (length > 0 && std::isupper(static_cast<unsigned char>(word[0])) == 0 &&
        without_style(word) == wanted && has_word(line, word, then))
      return true;
    rest.remove_prefix(std::max<size_t>(length, 1));
  }
  return false;
}

bool is_number(std::string_view name) { return name.find_first_not_of("0123456789") == name.npos; }

}  // namespace

bool Candidates::matches(int block, const Step& method) const {
  const Outline::Block& b = outline_.blocks[block];
  if (method.class_id != Step::kAnyClass) return std::ranges::count(b.classes, method.class_id) > 0;
  const int own = b.classes.front();
  return !named_[own] && !outline_.classes[own].starts_with("torch::nn::");
}

std::vector<int> Candidates::holding(int parent, const Step& method, const ObservedOp& op) const {
  std::vector<int> result;
  for (const auto owners : op.owners) {
    std::vector<int> holders;
    const auto first = std::ranges::upper_bound(owners, parent);
    for (auto owner = first; owner != owners.end() && outline_.contains(parent, *owner); ++owner) {
      int outermost = kNone;
      for (int b = *owner; b != parent; b = outline_.blocks[b].parent) {
        if (matches(b, method)) outermost = b;
      }
      if (outermost != kNone && (holders.empty() || holders.back() != outermost)) {
        holders.push_back(outermost);
      }
    }
    std::vector<int> common;
    std::ranges::set_intersection(result, holders, std::back_inserter(common));
    if (!common.empty()) result = std::move(common);
    if (result.empty()) result = std::move(holders);
  }
  return result;
}

std::vector<int> Candidates::below(int parent, const Step& method, bool deep) const {
  std::vector<int> found;
  for (int b = parent + 1; b < outline_.blocks[parent].end;) {
    const bool match = matches(b, method);
    if (match) found.push_back(b);
    const bool enter = !match && (deep || outline_.blocks[b].kind == Kind::kContainer);
    b = enter ? b + 1 : outline_.blocks[b].end;
  }
  return found;
}

bool Candidates::could_run(int block, std::span<const Step> inner) const {
  const auto [entry, is_new] = could_run_.try_emplace({block, inner.data()});
  if (!is_new) return entry->second;
  std::vector<int> running{block};
  for (const Step& step : inner) {
    if (step.kind != Step::Kind::kMethod) continue;
    std::vector<int> next;
    for (int covered = 0; const int outer : running) {
      for (int b = std::max(outer, covered); b < outline_.blocks[outer].end; ++b) {
        if (matches(b, step)) next.push_back(b);
      }
      covered = std::max(covered, outline_.blocks[outer].end);
    }
    running = std::move(next);
  }
  return entry->second = !running.empty();
}

std::vector<int> Candidates::row_from(int first) const {
  const auto& blocks = outline_.blocks;
  std::vector<int> row{first};
  for (int b = blocks[first].end; outline_.contains(blocks[first].parent, b); b = blocks[b].end) {
    if (outline_.classes[blocks[b].classes.front()] == "torch::nn::IdentityImpl") continue;
    if (blocks[b].has_tensors || blocks[b].classes != blocks[first].classes) break;
    row.push_back(b);
  }
  return row;
}

std::vector<int> Candidates::spelled_out(int parent, const Step& method) const {
  std::vector<int> best;
  if (method.source.empty()) return best;
  int most = 1;
  std::vector<std::pair<int, int>> todo{{parent, 0}};  // A block, and the names spelled up to it.
  while (!todo.empty()) {
    const auto [block, names] = todo.back();
    todo.pop_back();
    for (const int child : outline_.blocks[block].children) {
      const std::string& name = outline_.blocks[child].name;
      const bool match = matches(child, method);
      // A local variable may have a child's name, but is not called.
      if (!is_number(name) && !has_name(method.source, name, match ? "(-.[\"" : "")) continue;
      // One word does not spell two levels, as "body" would in body.0.body.
      bool spent = false;
      for (int b = block; b != parent; b = outline_.blocks[b].parent)
        spent |= !is_number(name) && outline_.blocks[b].name == name;
      if (spent && method.source.find(name) == method.source.rfind(name)) continue;
      const int spelled = names + int{!is_number(name)};
      // An item of a list is reached by a loop variable, but not so that item's own items.
      if (!is_number(name) || !match) todo.emplace_back(child, spelled);
      if (!match || spelled < most) continue;
      if (spelled > most) best.clear();
      most = spelled;
      best.push_back(child);
    }
  }
  std::ranges::sort(best);
  return best;
}

bool Candidates::is_temporary(const Step& method) const {
  if (method.class_id == Step::kAnyClass) return false;
  std::string_view name = outline_.classes[method.class_id];
  name.remove_prefix(name.rfind(':') + 1);
  if (has_word(method.source, name, "({")) return true;
  return name.ends_with("Impl") && has_word(method.source, name.substr(0, name.size() - 4), "({");
}

void Candidates::add_invisible(int parent, std::vector<int>& blocks) const {
  for (int b = parent + 1; b < outline_.blocks[parent].end;) {
    const Outline::Block& block = outline_.blocks[b];
    const bool invisible = !block.has_tensors && !named_[block.classes.front()];
    if (invisible && block.kind == Kind::kUser) blocks.push_back(b);
    b = invisible || block.kind == Kind::kContainer ? b + 1 : block.end;
  }
}

}  // namespace blockgraph::detail
