#include "blockgraph/lazy/dims/fit.h"

#include <algorithm>
#include <bit>

#include "blockgraph/lazy/dims/formula_search.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns `point` with dimension `d` moved down by some steps, as far as its range allows.
Point stepped_down(std::span<const Dim> dims, Point point, size_t d, int64_t steps) {
  point[d] = std::max(dims[d].min(), point[d] - steps * dims[d].step());
  return point;
}

/// Returns the points around the first step or bend of `formula` below the largest value of each
/// dimension. Other points leave it open where exactly that lies.
std::vector<Point> points_at_bends(std::span<const Dim> dims, const Formula& formula) {
  constexpr int64_t kFarthest = 1 << 16;
  std::vector<Point> points;
  const Point largest = largest_point(dims);
  for (size_t d = 0; d < dims.size() && !formula.is_polynomial(); ++d) {
    const auto below = [&](int64_t steps) { return stepped_down(dims, largest, d, steps); };
    const auto drop = [&](int64_t steps) {
      return formula.at(below(steps)) - formula.at(below(steps + 1));
    };
    for (int64_t steps = 1; steps + 1 < std::min(count_of(dims[d]), kFarthest); ++steps) {
      if (drop(steps) == drop(steps - 1)) continue;
      points.insert(points.end(), {below(steps), below(steps + 1)});
      break;
    }
  }
  return points;
}

/// Whether `now` gives at `point` what `before` gave, or claims nothing.
bool agrees(const Fit::Number& before, const Fit::Number& now, const Point& point) {
  if (std::holds_alternative<std::monostate>(now)) return true;
  if (before.index() != now.index()) return false;
  if (const auto* formula = std::get_if<Formula>(&now))
    return formula->at(point) == std::get<Formula>(before).at(point);
  return std::bit_cast<int64_t>(std::get<RealFormula>(now).at(point)) ==
         std::bit_cast<int64_t>(std::get<RealFormula>(before).at(point));
}

}  // namespace

Fit::Fit(Tracer tracer, const Graph& largest) : tracer_(std::move(tracer)) {
  choose_pattern(largest);
  explore();
}

// A slice of a mask or a cache keeps all at the largest size, and is then no op. So the graph just
// below that size may have more steps.
void Fit::choose_pattern(const Graph& largest) {
  Point point = largest_point(dims());
  Point below = point;
  for (size_t d = 0; d < dims().size(); ++d) below = stepped_down(dims(), below, d, 1);
  pattern_.emplace(largest);
  try {
    if (below != point) {
      const Pattern other(tracer_.graph_at(below, /*placed=*/true));
      if (other.steps() > pattern_->steps() &&
          std::holds_alternative<Alignment>(other.align(pattern_->data()))) {
        pattern_.emplace(other.graph());
        point = below;
      }
    }
  } catch (const Error&) {
    object_to_departure(below);
  }
  sample_points_ = {point};
  samples_ = {std::get<Alignment>(pattern_->align(pattern_->data())).numbers};
  confirmed_ = {point};
}

void Fit::explore() {
  constexpr size_t kMostDepartures = 6;
  constexpr int64_t kRandomPoints = 12;
  constexpr int kRounds = 8;
  const auto try_point = [&](const Point& point) {
    if (departing_.size() < kMostDepartures + dims().size()) confirm(point);
  };
  const Point largest = largest_point(dims());
  try_point(largest);
  for (size_t d = 0; d < dims().size(); ++d) try_point(stepped_down(dims(), largest, d, 1));
  for (size_t d = 0; d < dims().size(); ++d)
    try_point(stepped_down(dims(), largest, d, count_of(dims()[d])));
  try_point(smallest_point(dims()));
  std::ranges::for_each(highest_points(dims()), try_point);
  for (const Point& point : random_points(dims(), kRandomPoints + std::ssize(counts())))
    try_point(point);
  formulas_ = search();
  object_to_unfit_argument();
  for (int round = 0; round < kRounds; ++round) {
    const size_t before = revision();
    for (const Number& number : std::vector(formulas_.numbers)) {
      if (const auto* formula = std::get_if<Formula>(&number))
        std::ranges::for_each(points_at_bends(dims(), *formula), try_point);
    }
    if (revision() == before) break;
  }
}

void Fit::confirm(const Point& point) {
  for (std::vector<Point> doubtful{point}; !doubtful.empty();) {
    const Point next = std::move(doubtful.back());
    doubtful.pop_back();
    if (!confirmed_.contains(next) && !departing_.contains(next)) visit(next, doubtful);
  }
}

int64_t Fit::confirmed() const {
  std::set<Point> named;
  for (const Point& point : confirmed_)
    named.emplace(point.begin(), point.begin() + std::ssize(named_dims()));
  return std::ssize(named);
}

void Fit::visit(Point point, std::vector<Point>& doubtful) {
  std::variant<Alignment, Departure> outcome = Departure();
  try {
    const Graph graph = tracer_.graph_at(point, /*placed=*/false);
    if (confirmed_.contains(point)) return;
    outcome = pattern_->align(GraphAccess::data(graph));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is a departure, and reported as one.
  }
  auto* alignment = std::get_if<Alignment>(&outcome);
  if (alignment == nullptr) return object_to_departure(point);
  confirmed_.insert(point);
  // The first points are all samples, and the first search waits for them.
  const bool has_formulas = !formulas_.numbers.empty();
  if (has_formulas && predicts(point, alignment->numbers)) return;
  sample_points_.push_back(point);
  samples_.push_back(std::move(alignment->numbers));
  if (has_formulas) refit(doubtful);
}

bool Fit::predicts(const Point& point, std::span<const int64_t> numbers) const {
  std::vector<std::optional<int64_t>> checked(formulas_.numbers.size());
  for (size_t slot = 0; slot < numbers.size(); ++slot) {
    if (std::exchange(checked[formulas_.of_slot[slot]], numbers[slot]) == numbers[slot]) continue;
    const auto* formula = std::get_if<Formula>(&number(slot));
    if (formula != nullptr && formula->at(point) != numbers[slot]) return false;
    const auto* real = std::get_if<RealFormula>(&number(slot));
    if (real != nullptr && !real->gives(point, std::bit_cast<double>(numbers[slot]))) return false;
  }
  return true;
}

void Fit::refit(std::vector<Point>& doubtful) {
  const Formulas before = std::exchange(formulas_, search());
  std::set<std::pair<uint32_t, uint32_t>> changes;
  for (size_t slot = 0; slot < before.of_slot.size(); ++slot)
    changes.emplace(before.of_slot[slot], formulas_.of_slot[slot]);
  std::erase_if(confirmed_, [&](const Point& earlier) {
    const bool holds = std::ranges::all_of(changes, [&](const auto& change) {
      return agrees(before.numbers[change.first], formulas_.numbers[change.second], earlier);
    });
    if (holds || std::ranges::count(sample_points_, earlier) > 0) return false;
    doubtful.push_back(earlier);
    return true;
  });
  object_to_unfit_argument();
}

Fit::Formulas Fit::search() const {
  FormulaSearch search(sample_points_);
  Formulas formulas;
  std::map<std::pair<bool, FormulaSearch::Series>, uint32_t> known;
  for (size_t slot = 0; slot < pattern_->slots(); ++slot) {
    FormulaSearch::Series series;
    for (const std::vector<int64_t>& sample : samples_) series.push_back(sample[slot]);
    const auto [entry, is_new] = known.try_emplace({pattern_->is_real(slot), series}, known.size());
    formulas.of_slot.push_back(entry->second);
    if (!is_new) continue;
    Number& number = formulas.numbers.emplace_back();
    if (pattern_->is_real(slot)) {
      std::vector<double> reals;
      for (const int64_t bits : series) reals.push_back(std::bit_cast<double>(bits));
      if (const auto formula = search.find_real(reals)) number = *formula;
    } else if (const auto formula = search.find(series)) {
      number = *formula;
    }
  }
  return formulas;
}

void Fit::object_to_departure(Point point) {
  departing_.insert(point);
  if (objection_) return;
  const std::string place = point_text(dims(), point);
  try {
    const Graph graph = tracer_.graph_at(point, /*placed=*/true);
    const GraphData& data = GraphAccess::data(graph);
    const auto outcome = pattern_->align(data);
    const auto* departure = std::get_if<Departure>(&outcome);
    if (departure == nullptr) fail("two runs of it differ.");
    const std::string site = departure->node ? where(data[*departure->node].site)
                             : departure->pattern_node
                                 ? where(pattern_->data()[*departure->pattern_node].site)
                                 : "forward";
    objection_ = fmt::format("At {}, {} {}.", place, site, departure->text);
  } catch (const Error& error) {
    objection_ = fmt::format("At {}, forward has no graph: {}", place, error.what());
  }
}

void Fit::object_to_unfit_argument() {
  const GraphData& data = pattern_->data();
  for (size_t n = 0; n < data.nodes.size() && !objection_; ++n) {
    const NodeData& node = data.nodes[n];
    for (size_t a = 0; a < node.arguments.size() && !objection_; ++a) {
      for (auto [slot, end] = pattern_->slots_of(NodeId(n), a); slot < end; ++slot) {
        if (!std::holds_alternative<std::monostate>(number(slot))) continue;
        const auto value_at = [&](size_t sample) {
          const int64_t bits = samples_[sample][slot];
          return fmt::format("{} at {}",
                             pattern_->is_real(slot) ? fmt::to_string(std::bit_cast<double>(bits))
                                                     : fmt::to_string(bits),
                             point_text(dims(), sample_points_[sample]));
        };
        size_t other = samples_.size() - 1;
        while (samples_[other][slot] == samples_[0][slot]) --other;
        objection_ = fmt::format(
            "{} gives {} an argument `{}` for which no expression was found: it is {}, but {}.",
            where(node.site), node.name(), node.op->schema().arguments()[a].name(), value_at(other),
            value_at(0));
        break;
      }
    }
  }
}

}  // namespace blockgraph::detail
