#include "blockgraph/lazy/draw/backward/backward_graph.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <unordered_map>

#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using torch::autograd::Edge;

class BackwardWalk {
 public:
  explicit BackwardWalk(const NamedTensors& names) {
    for (const auto& [name, tensor] : names) {
      if (tensor.defined()) named_.try_emplace(place_of(tensor), name, tensor);
    }
  }

  void add_output(const std::string& name, const at::Tensor& tensor) {
    refresh_history(name, tensor);
    const size_t box = tensor_box(tensor);
    if (std::exchange(graph_.boxes[box].output, true)) return;
    if (graph_.boxes[box].name.empty()) graph_.boxes[box].name = name;
    if (!tensor.is_view()) return;
    const size_t base = tensor_box(at::Tensor(tensor._base()));
    graph_.boxes[base].base = true;
    graph_.arrows.push_back({.from = box, .to = base, .to_base = true});
  }

  /// The list of boxes is the queue, so that no depth of graph can overflow the stack.
  BackwardGraph finish() {
    for (size_t next = 0; next < graph_.boxes.size(); ++next) {
      const BackwardBox box = graph_.boxes[next];
      if (box.node) {
        for (const Edge& edge : box.node->next_edges()) follow(next, edge);
      } else if (const AutogradNode node = history_of(box.tensor)) {
        connect(next, Edge(node, box.tensor.output_nr()));
      }
    }
    return std::move(graph_);
  }

 private:
  /// A tensor with a history is the result of a node, whichever handle or saved copy stands for it.
  using Place = std::pair<const void*, uint32_t>;

  static Place place_of(const at::Tensor& tensor) {
    if (const AutogradNode node = history_of(tensor)) return {node.get(), tensor.output_nr()};
    return {tensor.unsafeGetTensorImpl(), 0};
  }

  /// After a write to its base, a view gets a new node at its next use, as it would in backward.
  static void refresh_history(const std::string& name, const at::Tensor& tensor) {
    try {
      tensor.grad_fn();
    } catch (const c10::Error& error) {
      fail("draw_backward: {} has no valid history: {}", name, message_of(error));
    }
  }

  size_t tensor_box(const at::Tensor& tensor) {
    const auto [entry, is_new] = tensors_.try_emplace(place_of(tensor), graph_.boxes.size());
    if (is_new) {
      const auto named = named_.find(entry->first);
      graph_.boxes.push_back(
          {.tensor = tensor, .name = named != named_.end() ? named->second.first : ""});
    }
    return entry->second;
  }

  void connect(size_t from, const Edge& edge) {
    const auto [entry, is_new] = nodes_.try_emplace(edge.function.get(), graph_.boxes.size());
    if (is_new) graph_.boxes.push_back({.node = edge.function});
    graph_.arrows.push_back({from, entry->second, edge.input_nr});
  }

  void follow(size_t from, const Edge& edge) {
    if (!edge.function) return;
    const Place place(edge.function.get(), edge.input_nr);
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get())) {
      graph_.arrows.push_back({from, tensor_box(leaf->variable)});
    } else if (const auto drawn = tensors_.find(place); drawn != tensors_.end()) {
      graph_.arrows.push_back({from, drawn->second});
    } else if (const auto named = named_.find(place); named != named_.end()) {
      graph_.arrows.push_back({from, tensor_box(named->second.second)});
    } else {
      connect(from, edge);
    }
  }

  BackwardGraph graph_;
  std::unordered_map<Place, NamedTensors::value_type, c10::hash<Place>> named_;
  std::unordered_map<Place, size_t, c10::hash<Place>> tensors_;
  std::unordered_map<const void*, size_t> nodes_;
};

/// The weight of an unrolled loop would otherwise get an arrow from each step, across all the rest.
void repeat_busy_leaves(BackwardGraph& graph) {
  constexpr size_t kMostArrows = 4;
  std::vector<size_t> uses(graph.boxes.size());
  for (const BackwardArrow& arrow : graph.arrows) uses[arrow.to] += !arrow.to_base;
  for (BackwardArrow& arrow : graph.arrows) {
    BackwardBox& box = graph.boxes[arrow.to];
    if (uses[arrow.to] <= kMostArrows || box.node || box.output || box.base ||
        history_of(box.tensor))
      continue;
    if (std::exchange(box.copies, uses[arrow.to]) == 1) continue;
    arrow.to = graph.boxes.size();
    graph.boxes.push_back(box);
  }
}

/// For each box, the longest way to it from an output.
std::vector<int64_t> box_rows(const BackwardGraph& graph) {
  std::vector<std::vector<size_t>> targets(graph.boxes.size());
  std::vector<size_t> waiting(graph.boxes.size());
  for (const BackwardArrow& arrow : graph.arrows) {
    targets[arrow.from].push_back(arrow.to);
    ++waiting[arrow.to];
  }
  std::vector<size_t> ready;
  for (size_t box = 0; box < waiting.size(); ++box) {
    if (waiting[box] == 0) ready.push_back(box);
  }
  std::vector<int64_t> rows(graph.boxes.size());
  for (size_t done = 0; done < ready.size(); ++done) {
    for (const size_t target : targets[ready[done]]) {
      rows[target] = std::max(rows[target], rows[ready[done]] + 1);
      if (--waiting[target] == 0) ready.push_back(target);
    }
  }
  return rows;
}

void mark_trunk(BackwardGraph& graph, std::span<const int64_t> rows) {
  std::vector<BackwardArrow*> way_in(graph.boxes.size());
  for (BackwardArrow& arrow : graph.arrows) {
    if (rows[arrow.to] == rows[arrow.from] + 1) way_in[arrow.to] = &arrow;
  }
  const size_t deepest = std::ranges::max_element(rows) - rows.begin();
  for (BackwardArrow* arrow = way_in[deepest]; arrow != nullptr; arrow = way_in[arrow->from])
    arrow->trunk = true;
}

/// A hundred steps of a loop that all feed one stack would take Graphviz half a minute, and a
/// reader longer. So the longest arrows start at a tag beside their target.
void cut_long_arrows(BackwardGraph& graph, std::span<const int64_t> rows) {
  constexpr int64_t kMostRowsCrossed = 1500;
  constexpr int64_t kShortArrow = 4;
  constexpr int64_t kLongestArrow = 100;
  std::vector<std::pair<int64_t, size_t>> lengths;
  int64_t crossed = 0;
  for (size_t i = 0; i < graph.arrows.size(); ++i) {
    const BackwardArrow& arrow = graph.arrows[i];
    // A layout moves an output up to its node.
    if (!graph.boxes[arrow.from].node) continue;
    crossed += lengths.emplace_back(rows[arrow.to] - rows[arrow.from] - 1, i).first;
  }
  std::ranges::sort(lengths, std::greater());
  size_t numbered = 0;
  for (const auto& [length, i] : lengths) {
    // Once a node has tags, all its long arrows get one.
    const size_t from = graph.arrows[i].from;
    const bool cut =
        length > kLongestArrow || crossed > kMostRowsCrossed || graph.boxes[from].number > 0;
    if (!cut || length <= kShortArrow) continue;
    crossed -= length;
    if (graph.boxes[from].number == 0) graph.boxes[from].number = ++numbered;
    graph.arrows[i].from = graph.boxes.size();
    graph.boxes.push_back({.tag_of = from});
  }
}

}  // namespace

BackwardGraph backward_graph(const NamedTensors& outputs, const NamedTensors& names) {
  BackwardWalk walk(names);
  for (const auto& [name, tensor] : outputs) walk.add_output(name, tensor);
  BackwardGraph graph = walk.finish();
  repeat_busy_leaves(graph);
  const std::vector<int64_t> rows = box_rows(graph);
  mark_trunk(graph, rows);
  cut_long_arrows(graph, rows);
  return graph;
}

}  // namespace blockgraph::detail
