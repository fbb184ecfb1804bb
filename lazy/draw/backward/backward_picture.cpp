#include "blockgraph/lazy/draw/backward/backward_picture.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "blockgraph/lazy/draw/backward/backward_facts.h"
#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// The lines of a box under its title, in two columns.
class BoxRows {
 public:
  explicit BoxRows(size_t max_text) : max_text_(max_text) {}

  void add(std::string_view name, std::string_view text, std::string_view fill) {
    rows_.push_back(fmt::format("<TR>{}{}</TR>", cell(name, fill), cell(text, fill)));
    whole_ += fmt::format("{}{}: {}", whole_.empty() ? "" : "; ", name, text);
  }

  /// The attributes of a box with these rows. A long list is cut, and is whole on hover.
  std::string label(std::string_view title, std::span<const std::string> notes) const {
    constexpr size_t kMostRows = 20;
    std::string table = fmt::format(R"(<TR><TD COLSPAN="2"><B>{}</B></TD></TR>)", cut(title));
    const auto add_note = [&](std::string_view note) {
      table +=
          fmt::format(R"(<TR><TD COLSPAN="2"><FONT POINT-SIZE="9" COLOR="{}">{}</FONT></TD></TR>)",
                      kFaintInk, dot_text(note));
    };
    for (const std::string& note : notes) add_note(note);
    for (size_t i = 0; i < std::min(rows_.size(), kMostRows); ++i) table += rows_[i];
    if (rows_.size() > kMostRows) add_note(fmt::format("and {} more", rows_.size() - kMostRows));
    // A stack of a thousand tensors would make a tip larger than any screen.
    const std::string tip =
        shorten(whole_.empty() ? title : fmt::format("{}: {}", title, whole_), 1500);
    return fmt::format(
        R"(label=<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="{}">{}</TABLE>> {})",
        rows_.empty() ? 0 : 1, table, dot_tooltip(tip));
  }

 private:
  std::string cut(std::string_view text) const {
    return text.empty() ? " " : dot_text(shorten(text, max_text_));
  }
  std::string cell(std::string_view text, std::string_view fill) const {
    return fmt::format(R"(<TD ALIGN="LEFT"{}><FONT POINT-SIZE="9">{} </FONT></TD>)",
                       fill.empty() ? "" : fmt::format(R"( BGCOLOR="{}")", fill), cut(text));
  }

  size_t max_text_;
  std::vector<std::string> rows_;
  std::string whole_;
};

class BackwardDot {
 public:
  BackwardDot(const BackwardPicture& picture, const BackwardGraph& graph)
      : picture_(picture), graph_(graph) {
    for (const auto& [name, tensor] : picture.names) {
      if (const auto* memory = memory_of(tensor)) owners_.emplace(memory, Owner{name, tensor});
    }
  }

  std::string text() {
    std::string body;
    for (size_t i = 0; const BackwardBox& box : graph_.boxes)
      body += fmt::format("n{} [{}];\n", i++,
                          box.node     ? node_box(box)
                          : box.tag_of ? tag_box(graph_.boxes[*box.tag_of])
                                       : tensor_box(box));
    // Against the gradient, so that the model reads from the top as in the other pictures.
    for (const BackwardArrow& arrow : graph_.arrows)
      body += fmt::format("n{} -> n{} [{}{}];\n", arrow.to, arrow.from, arrow_style(arrow),
                          arrow.trunk ? " weight=100" : "");
    const std::string unreached = unreached_box();
    std::vector<LegendEntry> entries;
    for (const auto& [key, entry] : legend_) entries.push_back(entry);
    if (!graph_.arrows.empty()) entries.push_back({"arrows follow the gradient", "shape=plain"});
    return dot_preamble() + dot_legend(title(), entries) + body + unreached + "}\n";
  }

 private:
  /// The entries of the legend, in their order.
  enum class Key : uint8_t {
    kLeaf,
    kNode,
    kCustom,
    kTag,
    kSaved,
    kChanged,
    kNamed,
    kBase,
    kView,
    kOutput
  };
  struct Owner {
    std::string_view name;
    at::Tensor tensor;
  };

  static const c10::StorageImpl* memory_of(const at::Tensor& tensor) {
    return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                    : nullptr;
  }

  /// The legend has what the picture uses.
  std::string explained(Key key, const std::string& text, const std::string& style) {
    return legend_.try_emplace(key, text, style).first->second.style;
  }

  std::string title() const {
    const auto nodes = std::ranges::count_if(graph_.boxes, [](auto& box) { return !!box.node; });
    std::string text =
        fmt::format("Backward graph: {} node{}", with_commas(nodes), nodes == 1 ? "" : "s");
    int64_t bytes = 0;
    for (const c10::StorageImpl* memory : held_) bytes += static_cast<int64_t>(memory->nbytes());
    return picture_.saved ? fmt::format("{}, holding {}", text, byte_size(bytes)) : text;
  }

  std::string tensor_box(const BackwardBox& box) {
    const bool leaf = !history_of(box.tensor);
    std::vector<std::string> notes{tensor_text(box.tensor)};
    if (!box.tensor.requires_grad()) notes.emplace_back("requires no grad");
    if (box.copies > 1) notes.push_back(fmt::format("one of {} uses", with_commas(box.copies)));
    std::string style;
    if (box.output && box.tensor.is_view()) {
      style = explained(Key::kView, "output that is a view", dot_tensor_style(Role::kOutput, true));
    } else if (box.output) {
      style = explained(Key::kOutput, "output", dot_tensor_style(Role::kOutput));
    } else if (leaf && box.tensor.requires_grad()) {
      style = explained(Key::kLeaf, "leaf: gets a grad()", dot_tensor_style(Role::kParameter));
    } else {
      style = explained(Key::kNamed, "other tensor", dot_tensor_style(Role::kActivation));
    }
    if (box.base) explained(Key::kBase, "dotted line: a view's base", "shape=plain");
    const std::string_view unnamed = box.base ? "base" : "leaf";
    return BoxRows(picture_.max_text).label(box.name.empty() ? unnamed : box.name, notes) + ' ' +
           style;
  }

  /// " = fc.weight" for a named tensor, or " in fc.weight" for a view of one.
  std::string owner_text(const at::Tensor& saved) const {
    const auto [first, last] = owners_.equal_range(memory_of(saved));
    if (first == last || saved.is_nested()) return {};
    const auto same = std::find_if(first, last, [&](const auto& entry) {
      const at::Tensor& named = entry.second.tensor;
      return !named.is_nested() && named.sizes() == saved.sizes() &&
             named.strides() == saved.strides() && named.storage_offset() == saved.storage_offset();
    });
    if (same != last) return fmt::format(" = {}", same->second.name);
    return std::next(first) == last ? fmt::format(" in {}", first->second.name) : "";
  }

  void add_saved(BoxRows& rows, const SavedFact& saved) {
    using enum SavedFact::State;
    const auto band = [](std::string_view fill) {
      return fmt::format(R"(style=filled penwidth=0 fillcolor="{}")", fill);
    };
    explained(Key::kSaved, "saved tensor", band(kOrange.box));
    if (saved.state == kFreed) return rows.add(saved.name, "freed by backward", kOrange.box);
    if (saved.state == kPacked) return rows.add(saved.name, "checkpointed or packed", kOrange.box);
    if (const auto* memory = memory_of(saved.tensor)) held_.insert(memory);
    const std::string text = tensor_text(saved.tensor) + owner_text(saved.tensor);
    if (saved.state == kHeld) return rows.add(saved.name, text, kOrange.box);
    explained(Key::kChanged, "changed: backward will throw", band(kHeat.back()));
    rows.add(saved.name, text, kHeat.back());
    rows.add("", "changed in place since", kHeat.back());
  }

  /// The type of the gradient that a node gets, which is that of its op's result.
  static std::string gradient_text(const torch::autograd::Node& node, uint32_t result) {
    if (result >= node.num_inputs()) return {};
    const torch::autograd::InputMetadata& facts = node.input_metadata(result);
    if (facts.was_default_constructed() || facts.is_nested_tensor()) return {};
    return type_text({.sizes = at::DimVector(C10_AS_INTARRAYREF_SLOW(facts.shape_as_dim_vector())),
                      .dtype = facts.dtype().toScalarType(),
                      .device = facts.device()});
  }

  static std::string node_title(const BackwardFacts& facts, const BackwardBox& box) {
    return box.number == 0 ? facts.name : fmt::format("{} #{}", facts.name, box.number);
  }

  std::string tag_box(const BackwardBox& origin) {
    const auto [title, is_new] = tag_titles_.try_emplace(origin.number);
    if (is_new) title->second = node_title(facts_of(*origin.node), origin);
    return BoxRows(picture_.max_text).label(title->second, {}) + ' ' +
           explained(Key::kTag, "stands for a distant node", dot_op_style("white", kBlue.line));
  }

  std::string node_box(const BackwardBox& box) {
    const torch::autograd::Node& node = *box.node;
    const BackwardFacts facts = facts_of(node);
    std::vector<std::string> notes;
    if (!facts.inner.empty())
      notes.push_back(shorten(facts.inner, picture_.max_text) + " on a view");
    if (facts.custom) notes.emplace_back("custom Function");
    if (node.num_inputs() == 1) notes.push_back(gradient_text(node, 0));
    if (!facts.covered && (picture_.saved || picture_.attributes))
      notes.emplace_back("its fields are unknown");
    std::erase(notes, "");
    BoxRows rows(picture_.max_text);
    if (picture_.saved) {
      for (const SavedFact& saved : facts.saved) add_saved(rows, saved);
    }
    if (picture_.attributes) {
      for (const auto& [name, text] : facts.attributes) rows.add(name, text, "");
    }
    return rows.label(node_title(facts, box), notes) + ' ' +
           (facts.custom ? explained(Key::kCustom, "custom Function",
                                     dot_op_style(kPurple.box, kPurple.line) + " penwidth=2")
                         : explained(Key::kNode, "node, and the gradient it gets",
                                     dot_op_style(kBlue.box, kBlue.line)));
  }

  std::string arrow_style(const BackwardArrow& arrow) const {
    if (arrow.to_base) return fmt::format(R"(dir=none style=dotted penwidth=1.5 color="{}")", kInk);
    const AutogradNode& node = graph_.boxes[arrow.to].node;
    if (!node || node->num_inputs() == 1) return "dir=back";
    return fmt::format("dir=back label=< result {}: {} >", arrow.result,
                       dot_text(gradient_text(*node, arrow.result)));
  }

  std::string unreached_box() const {
    std::unordered_set<const void*> drawn;
    for (const BackwardBox& box : graph_.boxes) drawn.insert(box.tensor.unsafeGetTensorImpl());
    BoxRows rows(picture_.max_text);
    int64_t count = 0;
    // The unused come first, since they are the surprise.
    for (const bool trained : {true, false}) {
      for (const auto& [name, tensor] : picture_.parameters) {
        if (tensor.requires_grad() != trained) continue;
        if (trained && drawn.contains(tensor.unsafeGetTensorImpl())) continue;
        rows.add(name, trained ? "unused" : "frozen", "");
        ++count;
      }
    }
    if (count == 0) return {};
    const std::array notes{
        fmt::format("{} parameter{}", with_commas(count), count == 1 ? "" : "s")};
    return fmt::format("unreached [{} style=dashed color=\"{}\"];\n",
                       rows.label("No gradient", notes), kGrey.line);
  }

  const BackwardPicture& picture_;
  const BackwardGraph& graph_;
  std::multimap<const c10::StorageImpl*, Owner> owners_;
  std::unordered_set<const c10::StorageImpl*> held_;
  std::map<size_t, std::string> tag_titles_;
  std::map<Key, LegendEntry> legend_;
};

}  // namespace

void write_backward_picture(const BackwardPicture& picture, const std::filesystem::path& file) {
  const std::string format = format_of("draw_backward", file, ".svg, .png, .pdf or .dot");
  const BackwardGraph graph = backward_graph(picture.outputs, picture.names);
  if (graph.boxes.size() > kMaxLaidOutBoxes && !is_dot(format)) {
    fail(
        "draw_backward: the picture has {} boxes, and Graphviz stalls past {}. Draw a tensor from "
        "earlier in the model, detach() what does not matter, or write a .dot file, which has no "
        "limit.",
        with_commas(std::ssize(graph.boxes)), with_commas(kMaxLaidOutBoxes));
  }
  write_picture("draw_backward", file, BackwardDot(picture, graph).text());
}

}  // namespace blockgraph::detail
