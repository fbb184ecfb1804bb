#include "blockgraph/lazy/dims/description.h"

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns the formula of a slot as text, "?" if there is none, and nothing for a constant.
std::string expression_of(const Fit& fit, size_t slot) {
  const Fit::Number& number = fit.number(slot);
  if (const auto* formula = std::get_if<Formula>(&number))
    return formula->constant() ? "" : formula->text(fit.dims());
  if (const auto* real = std::get_if<RealFormula>(&number))
    return real->is_constant() ? "" : real->text(fit.dims());
  return "?";
}

/// Returns the expressions of a range of slots, or none if all are constant.
std::vector<std::string> expressions_of(const Fit& fit, size_t slot, size_t end) {
  std::vector<std::string> texts;
  for (; slot < end; ++slot) texts.push_back(expression_of(fit, slot));
  if (std::ranges::all_of(texts, &std::string::empty)) texts.clear();
  return texts;
}

void describe_argument(Argument& argument, std::vector<std::string> texts) {
  if (texts.empty()) return;
  if (!argument.constant.isList()) {
    argument.expression = texts[0];
    return;
  }
  for (size_t i = 0; i < texts.size(); ++i) {
    if (texts[i].empty()) texts[i] = c10::str(argument.constant.toListRef()[i]);
  }
  argument.expression = fmt::format("[{}]", fmt::join(texts, ", "));
}

std::vector<std::string> first_notes(std::span<const Dim> dims) {
  std::vector<std::string> ranges;
  for (const Dim& dim : dims) ranges.push_back(fmt::format("{} {}", dim.name(), range_text(dim)));
  for (const Dim& dim : dims)
    std::ranges::transform(dim.bounds(), std::back_inserter(ranges), bound_text);
  return {fmt::format("Named dimensions: {}.", fmt::join(ranges, ", ")),
          fmt::format("Figures are for {}.", point_text(dims, largest_point(dims)))};
}

}  // namespace

Graph describe_with(const Fit& fit, const Graph& largest) {
  GraphData data = GraphAccess::data(largest);
  const Pattern& pattern = fit.pattern();
  const Alignment alignment = std::get<Alignment>(pattern.align(data));
  for (size_t v = 0; v < data.values.size(); ++v) {
    if (alignment.values[v] == kNoValue) continue;
    TensorType& type = data.values[v].type;
    const size_t first = pattern.first_slot(alignment.values[v]);
    type.expressions = expressions_of(fit, first, first + type.sizes.size());
  }
  for (size_t n = 0; n < data.nodes.size(); ++n) {
    std::vector<Argument>& arguments = data.nodes[n].arguments;
    for (size_t a = 0; a < arguments.size() && alignment.nodes[n]; ++a) {
      const auto [first, end] = pattern.slots_of(*alignment.nodes[n], a);
      describe_argument(arguments[a], expressions_of(fit, first, end));
    }
  }
  data.notes = first_notes(fit.named_dims());
  for (const Dim& count : fit.counts()) {
    data.notes.push_back(fmt::format("{} depends on values, and is taken at its largest, {}.",
                                     count.name(), count.max()));
  }
  const auto points = count_of(fit.named_dims());
  data.notes.push_back(fmt::format("Running forward confirmed the expressions at {}{} points.",
                                   with_commas(fit.confirmed()),
                                   points ? " of " + with_commas(*points) : ""));
  if (fit.objection()) data.notes.push_back(*fit.objection());
  return GraphAccess::make(std::move(data));
}

Graph describe_without_fit(std::span<const Dim> dims, const Graph& largest,
                           std::string_view cause) {
  GraphData data = GraphAccess::data(largest);
  data.notes = first_notes(dims);
  data.notes.emplace_back(cause);
  return GraphAccess::make(std::move(data));
}

}  // namespace blockgraph::detail
