#include "blockgraph/lazy/onnx/builder.h"

#include <algorithm>

#include "blockgraph/lazy/onnx/terms.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

/// Returns "/h.0/attn/" for "h.0.attn", as PyTorch's exporter names the nodes of a module.
std::string prefix_of(const std::string& path) {
  std::string prefix = "/" + path;
  for (size_t i = 0; i + 1 < prefix.size(); ++i) {
    if (prefix[i] == '.' && (prefix[i + 1] < '0' || prefix[i + 1] > '9')) prefix[i] = '/';
  }
  return path.empty() ? prefix : prefix + '/';
}

Sizes with_pair(Sizes sizes) {
  sizes.emplace_back(2);
  return sizes;
}

/// Hands out names, each once.
class Names {
 public:
  std::string take(const std::string& wanted) {
    std::string name = wanted;
    for (size_t& count = counts_[wanted]; !taken_.insert(name).second;)
      name = fmt::format("{}_{}", wanted, ++count);
    return name;
  }

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, size_t> counts_;
};

}  // namespace

void Builder::move_to(const Site& site) {
  prefix_ = prefix_of(site.scope ? site.scope->path() : "");
  source_ = short_location(site.location);
}

Term Builder::define(Kind kind, std::string name, at::ScalarType dtype) {
  values_.push_back({kind, std::move(name), dtype});
  return term(values_.size() - 1);
}

Term Builder::input(std::string name, at::ScalarType dtype, const Sizes& sizes) {
  if (at::isComplexType(dtype)) {
    const Term both = input(std::move(name), c10::toRealValueType(dtype), with_pair(sizes));
    return from_pairs(both, std::ssize(sizes));
  }
  const Term made = define(Kind::kInput, std::move(name), dtype);
  values_[made.id].sizes = sizes;
  inputs_.push_back(made.id);
  return made;
}

void Builder::output(std::string name, Term term, const Sizes& sizes) {
  if (at::isComplexType(term.dtype))
    return output(std::move(name), to_pairs(term, std::ssize(sizes)), with_pair(sizes));
  if (values_[term.id].kind != Kind::kComputed || values_[term.id].is_output)
    term = node("Identity", {&term, 1}, {}, {&term.dtype, 1}, /*pure=*/false)[0];
  values_[term.id] = {Kind::kComputed, std::move(name), term.dtype, sizes, {}, true};
  outputs_.push_back(term.id);
}

Term Builder::weight(const at::Tensor& tensor, const std::string& name) {
  constexpr size_t kSmall = 256;
  if (tensor.is_complex())
    return from_pairs(weight(at::view_as_real(tensor.detach().resolve_conj()), name), tensor.dim());
  std::string key = fmt::format("{} {} ", c10::toString(tensor.scalar_type()), tensor.sizes());
  if (name.empty() && tensor.nbytes() <= kSmall) {
    const at::Tensor dense = tensor.cpu().resolve_neg().contiguous();
    key += "holds ";
    key.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  } else {
    key += fmt::format("at {} {} {}", tensor.const_data_ptr(), tensor.strides(), tensor.is_neg());
  }
  std::vector<Term>& known = known_[key];
  if (known.empty()) {
    known = {
        define(Kind::kWeight, name.empty() ? prefix_ + "constant" : name, tensor.scalar_type())};
    values_.back().data = tensor;
  }
  return known[0];
}

Term Builder::complex(const Term& real, const Term& imaginary) {
  std::vector<Term>& known = known_[fmt::format("complex {} {}", real.id, imaginary.id)];
  if (known.empty()) {
    known = {define(Kind::kComputed, "", c10::toComplexType(real.dtype))};
    parts_[known[0].id] = {real, imaginary};
  }
  return known[0];
}

Term Builder::placeholder(at::ScalarType dtype) {
  if (!at::isComplexType(dtype)) return define(Kind::kComputed, "", dtype);
  const Term part = placeholder(c10::toRealValueType(dtype));
  return complex(part, part);
}

std::pair<std::string_view, Term> Builder::maker(const Term& term) const {
  const std::optional<size_t> position = values_[term.id].maker;
  if (!position || nodes_[*position].inputs.empty()) return {};
  return {nodes_[*position].op, nodes_[*position].inputs[0]};
}

std::vector<Term> Builder::node(std::string_view op, std::span<const Term> inputs,
                                const OnnxAttributes& attributes,
                                std::span<const at::ScalarType> dtypes, bool pure) {
  std::string key = fmt::format("{}/{}", op, dtypes.size());
  for (const Term& input : inputs) key += input ? fmt::format(" {}", input.id) : " _";
  for (const auto& [name, value] : attributes) key += c10::str(' ', name, '=', value);
  const auto [entry, is_new] = known_.try_emplace(pure ? key : fmt::to_string(nodes_.size()));
  if (!is_new) return entry->second;
  for (const at::ScalarType dtype : dtypes) {
    entry->second.push_back(define(Kind::kComputed, "", dtype));
    values_.back().maker = nodes_.size();
  }
  nodes_.push_back({std::string(op),
                    {inputs.begin(), inputs.end()},
                    entry->second,
                    attributes,
                    prefix_ + std::string(op),
                    source_});
  return entry->second;
}

void Builder::annotate(Term term, at::ScalarType dtype, const Sizes& sizes) {
  Value& value = values_[term.id];
  if (value.kind != Kind::kComputed || value.sizes) return;
  value.dtype = dtype;
  value.sizes = sizes;
}

void Builder::locate(size_t position, Term term, std::optional<int64_t> axis) {
  places_[position].push_back({term, axis});
}

bool Builder::knows(const Formula& formula) const {
  if (formula.kind() == Formula::Kind::kDim) return is_located(formula.position());
  return formula.constant() || (knows(formula.left()) && knows(formula.right()));
}

std::pair<double, double> Builder::range_of(const Formula& formula) const {
  using enum Formula::Kind;
  if (const auto number = formula.constant()) return {*number, *number};
  if (formula.kind() == kDim) {
    // A count may be larger elsewhere than at the largest sizes.
    if (formula.position() >= named_) return {0, std::numeric_limits<int32_t>::max()};
    return {dims_[formula.position()].min(), dims_[formula.position()].max()};
  }
  const auto [a, b] = range_of(formula.left());
  const auto [c, d] = range_of(formula.right());
  const double size = std::max(-a, b);
  switch (formula.kind()) {
    case kAdd:
      return {a + c, b + d};
    case kSubtract:
      return {a - d, b - c};
    case kMultiply:
      return std::minmax({a * c, a * d, b * c, b * d});
    case kMin:
      return {std::min(a, c), std::min(b, d)};
    case kMax:
      return {std::max(a, c), std::max(b, d)};
    case kDivide:
      if (c <= 0) return {-size, size};
      return {std::trunc(std::min(a / c, a / d)), std::trunc(std::max(b / c, b / d))};
    default:
      return {a < 0 ? -size : 0, size};
  }
}

Term Builder::constant(const at::Scalar& value, at::ScalarType dtype) {
  if (at::isComplexType(dtype)) {
    const c10::complex<double> number = value.toComplexDouble();
    const at::ScalarType part = c10::toRealValueType(dtype);
    return complex(constant(number.real(), part), constant(number.imag(), part));
  }
  const at::ScalarType widest = value.isFloatingPoint() ? at::kDouble : at::kLong;
  return weight(at::scalar_tensor(value, widest).to(dtype));
}

Term Builder::scalar(const Formula& formula, at::ScalarType dtype) {
  if (const auto number = formula.constant()) return constant(*number, dtype);
  return cast(squeeze(item(formula), {0}), dtype);
}

Term Builder::list(const Sizes& formulas) {
  std::vector<int64_t> numbers;
  for (const Formula& formula : formulas) {
    if (const auto number = formula.constant()) numbers.push_back(*number);
  }
  if (numbers.size() == formulas.size()) return weight(at::tensor(numbers, at::kLong));
  std::vector<Term> items;
  for (const Formula& formula : formulas) items.push_back(item(formula));
  return concat(items, 0);
}

Term Builder::item(const Formula& formula) {
  using enum Formula::Kind;
  if (formula.constant()) return list({formula});
  if (formula.kind() == kDim) {
    if (!knows(formula)) throw Unsupported("gives a size for which no expression was found");
    return item(places_.at(formula.position()).front());
  }
  const Term a = item(formula.left());
  const Term b = item(formula.right());
  // Engines differ in how their Div rounds a negative integer, so this leaves it none to round.
  if (formula.kind() == kDivide)
    return range_of(formula.left()).first >= 0 && range_of(formula.right()).first >= 0
               ? a / b
               : (a - op("Mod", {a, b}, {{"fmod", 1}})) / b;
  if (formula.kind() == kRemainder) return op("Mod", {a, b}, {{"fmod", 1}});
  if (formula.kind() == kMin) return minimum(a, b);
  if (formula.kind() == kMax) return maximum(a, b);
  return formula.kind() == kMultiply ? a * b : formula.kind() == kAdd ? a + b : a - b;
}

Term Builder::item(const Place& place) {
  if (!place.axis) return unsqueeze(place.term, {0});
  return op_as(at::kLong, "Shape", {place.term},
               {{"start", *place.axis}, {"end", *place.axis + 1}});
}

// ONNX has no assertion. So this reshapes a tensor of one element to the size 1 if all is well and
// to the size 2 if not. It returns that element, which is 1.
Term Builder::check(const Term& is_valid, std::string name) {
  const Term one = op("Reshape", {list({1}), where(is_valid, list({1}), list({2}))});
  nodes_[*values_[one.id].maker].name = std::move(name);
  return reduce("ReduceMax", one, {0}, /*keeps_axes=*/false);
}

Term Builder::check_range(size_t position) {
  const Dim& dim = dims_[position];
  const Term value = item(Formula::dim(position));
  Term is_valid = ~less(value, dim.min()) & ~less(dim.max(), value);
  if (dim.step() > 1) is_valid = is_valid & equal(op("Mod", {value - dim.min(), dim.step()}), 0);
  for (const Place& place : std::span(places_.at(position)).subspan(1))
    is_valid = is_valid & equal(item(place), value);
  return check(is_valid, fmt::format("{} must be {}, and the same in all inputs", dim.name(),
                                     range_text(dim)));
}

Term Builder::check_bound(const DimBound& bound) {
  Formula sum;
  for (const DimSum::Product& product : bound.sum.products()) {
    Formula term = product.factor;
    for (const std::string& name : product.names)
      term = term * Formula::dim(std::ranges::find(dims_, name, &Dim::name) - dims_.begin());
    sum = sum + term;
  }
  return check(~less(bound.limit, item(sum)), "the sizes must have " + bound_text(bound));
}

// An engine may skip what no output needs. So the smallest input that is needed is multiplied by
// the results of the checks, which leaves its values as they are and its sizes known.
void Builder::check_ranges() {
  const std::vector<bool> needed = find_needed();
  const auto cost = [&](uint32_t id) {
    return std::pair(!needed[id], range_of(product(*values_[id].sizes)).second);
  };
  const Term carrier = term(std::ranges::min(inputs_, {}, cost));
  std::vector<Node> later = std::exchange(nodes_, {});
  std::erase_if(
      known_, [&](const auto& entry) { return values_[entry.second[0].id].kind != Kind::kWeight; });
  prefix_ = "/ranges/";
  source_.clear();
  Term one = check_range(0);
  for (size_t d = 0; d < named_; ++d) {
    if (d > 0) one = one * check_range(d);
    for (const DimBound& bound : dims_[d].bounds()) one = one * check_bound(bound);
  }
  const Term checked = carrier * cast(one, carrier.dtype);
  annotate(checked, carrier.dtype, *values_[carrier.id].sizes);
  for (Node& node : later) {
    for (Term& input : node.inputs) {
      if (input && input.id == carrier.id) input = checked;
    }
    nodes_.push_back(std::move(node));
  }
}

std::vector<bool> Builder::find_needed() const {
  std::vector<bool> needed(values_.size());
  for (const uint32_t id : outputs_) needed[id] = true;
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](Term output) { return needed[output.id]; }))
      continue;
    for (const Term& output : node->outputs) needed[output.id] = true;
    for (const Term& input : node->inputs) {
      if (input) needed[input.id] = true;
    }
  }
  return needed;
}

OnnxModel::Typed Builder::typed(const Value& value) const {
  OnnxModel::Typed result{value.name, value.dtype, {}};
  for (const Formula& size : *value.sizes) {
    if (const auto number = size.constant()) {
      result.sizes.emplace_back(*number);
    } else {
      const bool is_unnamed = size.kind() == Formula::Kind::kDim && size.position() >= dims_.size();
      result.sizes.emplace_back(is_unnamed ? "" : size.text(dims_));
    }
  }
  return result;
}

OnnxModel Builder::finish() && {
  if (named_ > 0) check_ranges();
  const std::vector<bool> needed = find_needed();
  OnnxModel model{.opset = opset_};
  Names value_names;
  Names node_names;
  for (const auto& [ids, list] :
       {std::tie(inputs_, model.inputs), std::tie(outputs_, model.outputs)}) {
    for (const uint32_t id : ids) {
      if (value_names.take(values_[id].name) != values_[id].name) {
        fail("export_onnx: two inputs or outputs are named {:?}. Give each a name of its own.",
             values_[id].name);
      }
      list.push_back(typed(values_[id]));
    }
  }
  for (size_t id = 0; id < values_.size(); ++id) {
    Value& value = values_[id];
    if (value.kind != Kind::kWeight || !needed[id]) continue;
    value.name = value_names.take(value.name);
    model.weights.push_back({value.name, value.data});
  }
  for (Node& node : nodes_) {
    if (!needed[node.outputs[0].id]) continue;
    const size_t colons = node.op.find("::");
    const bool has_domain = colons != std::string::npos;
    OnnxModel::Node made{.name = node_names.take(node.name),
                         .domain = has_domain ? node.op.substr(0, colons) : "",
                         .op = has_domain ? node.op.substr(colons + 2) : node.op,
                         .attributes = std::move(node.attributes),
                         .source = std::move(node.source)};
    for (const Term& input : node.inputs)
      made.inputs.push_back(input ? values_[input.id].name : "");
    for (const Term& output : node.outputs) {
      Value& value = values_[output.id];
      if (!value.is_output) value.name = value_names.take(made.name + "_output");
      if (!value.is_output && value.sizes) model.inner_values.push_back(typed(value));
      made.outputs.push_back(value.name);
    }
    model.nodes.push_back(std::move(made));
  }
  return model;
}

}  // namespace blockgraph::detail::lowering
