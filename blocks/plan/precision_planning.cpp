#include <c10/util/ScopeExit.h>

#include <ostream>

#include "blockgraph/blocks/precision.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/hooks/borders.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

/// Tries precisions on a model, and measures each against float32.
class PrecisionSearch {
 public:
  PrecisionSearch(const Tree& tree, at::ScalarType dtype,
                  c10::function_ref<std::vector<at::Tensor>()> run)
      : tree_(tree), dtype_(dtype), run_(run) {}

  /// Finds the blocks that have products of their own, and computes the exact results.
  void begin(const GraphData& graph) {
    require_repeatable(graph);
    const ConfigSet unsure = blocks_with_unsure_borders(graph);
    std::unordered_map<const BlockConfig*, int> blocks;
    for (const BlockData& block : tree_.blocks) {
      if (block.type == BlockType::kModule)
        blocks[block.identity->config.get()] = block.identity->first;
    }
    for (const NodeData& node : graph.nodes) {
      const Scope* scope = node.site.scope.get();
      while (scope->previous() &&
             (!blocks.contains(&scope->config()) || unsure.contains(&scope->config())))
        scope = scope->previous().get();
      if (const int64_t work = multiply_adds(graph, node); work > 0)
        work_[blocks[&scope->config()]] += static_cast<double>(work);
    }
    exact_ = results();
    if (exact_.empty())
      fail("precision_to_fit: forward returns no floating-point tensor to compare.");
    if (error() == 0) return;
    fail(
        "precision_to_fit: two calls in float32 differ, or are not finite. Give it inputs and a "
        "model whose result is repeatable.");
  }

  PrecisionReport search(double max_error) {
    std::set<int> kept;
    if (const double error = error_keeping(kept); error <= max_error) return report(kept, error);
    // Errors add up roughly as their squares do, so the blocks go by squared error for their work.
    std::vector<std::pair<double, int>> order;
    for (const auto& [block, work] : work_) kept.insert(block);
    for (const auto& [block, work] : work_) {
      kept.erase(block);
      order.emplace_back(-std::pow(error_keeping(kept), 2) / work, block);
      kept.insert(block);
    }
    std::ranges::sort(order);
    const auto first = [&](size_t count) {
      std::set<int> some;
      for (size_t i = 0; i < count; ++i) some.insert(order[i].second);
      return some;
    };
    size_t enough = order.size();
    for (size_t too_few = 0; too_few + 1 < enough;) {
      const size_t middle = (too_few + enough) / 2;
      (error_keeping(first(middle)) <= max_error ? enough : too_few) = middle;
    }
    return report(first(enough), error_keeping(first(enough)));
  }

 private:
  static void require_repeatable(const GraphData& graph) {
    for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
      const auto outlasts = [&](ValueId id) {
        return !graph.base_of(id).producer && !graph.base_of(id).source.temporary;
      };
      if (!graph.nodes[n].draws() && std::ranges::none_of(graph.nodes[n].writes, outlasts))
        continue;
      fail(
          "precision_to_fit: {} draws random numbers, or writes to the model or an argument, and "
          "forward is about to run many times. Call eval() on the model, or set the precisions "
          "yourself.",
          graph.describe(NodeId{n}));
    }
    for (const std::string& name : graph.output_names) {
      if (name.starts_with("member"))
        fail(
            "precision_to_fit: forward assigns to a {}, and is about to run many times. Set the "
            "precisions yourself.",
            name);
    }
  }

  std::vector<at::Tensor> results() const {
    std::vector<at::Tensor> all;
    for (const at::Tensor& result : run_()) {
      if (result.defined() && result.is_floating_point())
        all.push_back(result.cpu().to(at::kDouble, false, /*copy=*/true));
    }
    return all;
  }

  /// An element that is not finite counts as right if it is the same in both.
  double error() const {
    const std::vector<at::Tensor> got = results();
    double worst = got.size() == exact_.size() ? 0 : INFINITY;
    for (size_t i = 0; i < exact_.size() && std::isfinite(worst); ++i) {
      if (got[i].sizes() != exact_[i].sizes()) return INFINITY;
      const auto off =
          (got[i] - exact_[i]).masked_fill(got[i] == exact_[i], 0).norm().item<double>();
      if (off != 0)
        worst = std::isnan(off)
                    ? INFINITY
                    : std::max(worst, off / exact_[i].nan_to_num(0, 0, 0).norm().item<double>());
    }
    return worst;
  }

  /// Sets the precisions so that the products of the blocks `kept` alone are in float32.
  double error_keeping(const std::set<int>& kept) const {
    const bool keeps_all = kept.size() == work_.size();
    for (int b = 0; b < std::ssize(tree_.blocks); ++b) {
      const BlockData& block = tree_.blocks[b];
      if (block.type != BlockType::kModule || block.identity->first != b) continue;
      BlockConfig& config = block.identity->config->precision(std::nullopt);
      const at::ScalarType wanted = kept.contains(b) ? at::kFloat : dtype_;
      if (!keeps_all && (b == 0 || work_.contains(b)) && block.scope->precision() != wanted)
        config.precision(wanted);
    }
    try {
      return error();
    } catch (const Error& error) {
      // A choice whose borders are a guess is one that cannot be taken.
      if (std::string_view(error.what()).find(Borders::kOtherPrecision) == std::string_view::npos)
        throw;
      return INFINITY;
    }
  }

  PrecisionReport report(const std::set<int>& kept, double error) const {
    PrecisionReport made{.dtype = dtype_, .error = error};
    double all = 0;
    for (const auto& [block, work] : work_) {
      all += work;
      kept.contains(block) ? made.blocks.push_back(tree_.blocks[block].scope->path())
                           : void(made.lowered += work);
    }
    if (all > 0) made.lowered /= all;
    return made;
  }

  const Tree& tree_;
  at::ScalarType dtype_;
  c10::function_ref<std::vector<at::Tensor>()> run_;
  /// The multiply-adds of each block that has products, without those of such blocks below it.
  std::map<int, double> work_;
  std::vector<at::Tensor> exact_;
};

}  // namespace

PrecisionReport fit_precision(const Block& root, at::ScalarType dtype, double max_error,
                              c10::function_ref<Graph()> trace,
                              c10::function_ref<std::vector<at::Tensor>()> run) {
  if (dtype == at::kFloat || precision_name(dtype).empty())
    fail("precision_to_fit: {} is no smaller precision. Take torch::kBFloat16, kFloat16 or kInt8.",
         c10::toString(dtype));
  if (std::isnan(max_error) || max_error < 0)
    fail("precision_to_fit: the largest error is {}, and must be at least 0.", max_error);
  const Tree& tree = Tree::of(root);
  std::vector<std::pair<BlockConfig*, std::optional<at::ScalarType>>> before;
  for (const Block& block : root.modules())
    before.emplace_back(&block.config(), block.config().precision());
  auto undo = c10::make_scope_exit([&] {
    for (const auto& [config, precision] : before) config->precision(precision);
  });
  for (const auto& [config, precision] : before) config->precision(std::nullopt);
  Modes modes = Modes::current();
  modes.autocast.fill(at::ScalarType::Undefined);
  const ModesGuard without_autocast(modes);
  const at::NoGradGuard no_grad;
  PrecisionSearch search(tree, dtype, run);
  search.begin(GraphAccess::data(trace()));
  PrecisionReport report = search.search(max_error);
  undo.release();
  return report;
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, const PrecisionReport& report) {
  stream << fmt::format("In {}: {:.1f}% of the multiply-adds, with an error of {:.2g}\n",
                        detail::precision_name(report.dtype), 100 * report.lowered, report.error);
  for (const std::string& path : report.blocks)
    stream << "In float32: " << (path.empty() ? "the root's own ops" : path) << '\n';
  return stream;
}

}  // namespace blockgraph
