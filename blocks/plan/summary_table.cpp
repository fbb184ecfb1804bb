#include <algorithm>
#include <ostream>
#include <range/v3/view/take.hpp>
#include <range/v3/view/transform.hpp>

#include "blockgraph/blocks/summary.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::with_commas;

std::string shapes(const std::vector<TensorType>& types) {
  constexpr size_t kShown = 2;
  const auto shape = [](const TensorType& type) {
    return fmt::format("[{}]", detail::sizes_text(type, ", "));
  };
  std::string text = fmt::to_string(
      fmt::join(types | ranges::views::take(kShown) | ranges::views::transform(shape), " "));
  return types.size() > kShown ? fmt::format("{} +{}", text, types.size() - kShown) : text;
}

std::string unless_zero(int64_t number, std::string (*format)(int64_t)) {
  return number == 0 ? "" : format(number);
}

std::string stages(const SummaryRow& row) {
  const std::vector<int>& ids = row.stages;
  if (ids.size() > 2 && ids.back() - ids.front() + 1 == std::ssize(ids))
    return fmt::format("{}-{}", ids.front(), ids.back());
  return fmt::to_string(fmt::join(ids, ","));
}

struct Column {
  std::string_view title;
  bool numeric;
  std::string (*cell)(const SummaryRow&);
};

using Row = const SummaryRow&;
constexpr std::array<Column, 13> kColumns{{
    {"Block", false,
     [](Row r) {
       return fmt::format("{:{}}{}", "", 2 * r.depth, detail::display_path(r.path, r.class_name));
     }},
    {"Class", false, [](Row r) { return r.class_name; }},
    {"Calls", true, [](Row r) { return r.calls > 1 ? std::to_string(r.calls) : ""; }},
    {"Input", false, [](Row r) { return shapes(r.inputs); }},
    {"Output", false, [](Row r) { return shapes(r.outputs); }},
    {"Parameters", true, [](Row r) { return unless_zero(r.parameters, with_commas); }},
    {"Frozen", true, [](Row r) { return unless_zero(r.frozen, with_commas); }},
    {"Unused", true, [](Row r) { return unless_zero(r.unused, with_commas); }},
    {"Mult-adds", true, [](Row r) { return unless_zero(r.multiply_adds, detail::with_prefix); }},
    {"Activations", true, [](Row r) { return unless_zero(r.activation_bytes, detail::byte_size); }},
    {"Precision", false,
     [](Row r) { return std::string(r.precision ? detail::precision_name(*r.precision) : ""); }},
    {"Stage", true, stages},
    {"Checkpoint", false,
     [](Row r) -> std::string {
       return r.checkpointed_ops == 0 ? "" : r.checkpointed_ops == r.ops ? "yes" : "partly";
     }},
}};

/// In terminal columns, which fmt knows how to count: it pads only what is narrower than asked.
size_t width_of(const std::string& text) {
  return text.size() - (fmt::formatted_size("{:{}}", text, text.size()) - text.size());
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Summary& summary) {
  std::vector<std::string> lines(summary.rows.size() + 1);
  size_t total = 0;
  for (const Column& column : kColumns) {
    std::vector<std::string> cells{std::string(column.title)};
    for (const SummaryRow& row : summary.rows) cells.push_back(column.cell(row));
    if (std::all_of(cells.begin() + 1, cells.end(), std::mem_fn(&std::string::empty))) continue;
    const size_t width = std::ranges::max(cells | ranges::views::transform(width_of));
    for (size_t i = 0; i < cells.size(); ++i) {
      lines[i] += column.numeric ? fmt::format("{:>{}}  ", cells[i], width)
                                 : fmt::format("{:<{}}  ", cells[i], width);
    }
    total += width + 2;
  }
  const std::string rule(std::max<size_t>(total, 2) - 2, '-');
  lines.insert(lines.begin() + 1, rule);
  lines.push_back(rule);
  for (const std::string& line : lines)
    stream << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';

  stream << fmt::format(
      "Parameters: {} ({} trainable, {} frozen, {} unused)\nMultiply-adds: {}\nActivations: {} "
      "from {} ops\n",
      with_commas(summary.parameters), with_commas(summary.trainable), with_commas(summary.frozen),
      with_commas(summary.unused), detail::with_prefix(summary.multiply_adds),
      detail::byte_size(summary.activation_bytes), with_commas(summary.ops));
  if (!summary.uncounted_ops.empty()) {
    std::vector<std::string> ops;
    for (const auto& [op, count] : summary.uncounted_ops)
      ops.push_back(fmt::format("{} ×{}", op, count));
    stream << fmt::format("Not among the multiply-adds: {}\n", fmt::join(ops, ", "));
  }
  if (summary.peak_training_bytes > 0)
    stream << fmt::format("Peak training memory: {}\n",
                          detail::byte_size(summary.peak_training_bytes));
  if (summary.peak_inference_bytes > 0)
    stream << fmt::format("Peak inference memory: {}\n",
                          detail::byte_size(summary.peak_inference_bytes));
  for (const std::string& note : summary.notes) stream << note << '\n';
  if (std::ranges::any_of(lines, [](const std::string& line) {
        return line.find("[~") != line.npos || line.find(", ~") != line.npos;
      }))
    stream << "A size after a ~ depends on values, and is that of the traced inputs.\n";
  if (const std::span unused(summary.unused_parameters); !unused.empty()) {
    const size_t shown = std::min<size_t>(unused.size(), 8);
    stream << fmt::format(
        "Unused: {}{}\n", fmt::join(unused.first(shown), ", "),
        shown < unused.size() ? fmt::format(" and {} more", unused.size() - shown) : "");
  }
  if (summary.ops_without_line > 0) {
    stream << fmt::format("Compiling the model with -g1 would add source lines to {} ops{}.\n",
                          with_commas(summary.ops_without_line),
                          summary.guessed_ops == 0
                              ? ""
                              : fmt::format(", and settle most of the {} whose block is a guess",
                                            with_commas(summary.guessed_ops)));
  } else if (summary.guessed_ops > 0) {
    stream << fmt::format(
        "The block of {} ops is a guess. A ScopeGuard in its forward settles that.\n",
        with_commas(summary.guessed_ops));
  }
  return stream;
}

}  // namespace blockgraph
