// The part of Signature that checks a call.

#include "blockgraph/blocks/exported/signature.h"

#include <algorithm>

#include "blockgraph/lazy/graph/tensor_type.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

std::string text_of_given(const c10::IValue& value) {
  if (value.isTensor()) return "a tensor " + TensorType::of(value.toTensor()).to_string();
  return fmt::format("{:.200}", c10::str(value));
}

bool is_same_constant(const c10::IValue& a, const c10::IValue& b) {
  if (a.isString() && b.isString()) return a.toStringRef() == b.toStringRef();
  if (a.isInt() && b.isInt()) return a.toInt() == b.toInt();
  if (!a.isScalar() || !b.isScalar()) return a.isNone() && b.isNone();
  const double x = a.toScalar().toDouble(), y = b.toScalar().toDouble();
  return x == y || (std::isnan(x) && std::isnan(y));
}

}  // namespace

std::string Signature::describe(Place place) const {
  const Input& input = inputs_[place.input];
  if (input.kind != Input::Kind::kTensor) return input.name;
  return fmt::format("{}.size({})", input.name, place.axis);
}

std::string Signature::listing() const {
  std::vector<std::string> names;
  for (const Input& input : inputs_)
    names.push_back(input.name + (input.is_positional ? "" : " (only through bg::named)"));
  return fmt::format("The model takes {:.1000}.",
                     names.empty() ? "nothing" : fmt::to_string(fmt::join(names, ", ")));
}

void Signature::match(const Given& given, const std::string& path, std::vector<c10::IValue>& values,
                      std::vector<bool>& seen) const {
  for (const Given& part : given.parts) match(part, path + '.' + part.key, values, seen);
  if (given.is_container) return;
  const auto found = by_path_.find(path);
  if (found == by_path_.end())
    fail("the argument {} is none of the model's inputs. {}", path, listing());
  if (seen[found->second]) fail("{} is given twice.", inputs_[found->second].name);
  seen[found->second] = true;
  values[found->second] = given.value;
}

bool Signature::is_flat(std::span<const Given> arguments) const {
  if (arguments.empty() || !arguments[0].key.empty() || !arguments[0].is_container) return false;
  if (std::ranges::any_of(arguments.subspan(1), &std::string::empty, &Given::key)) return false;
  for (size_t index = 0; const Given& part : arguments[0].parts) {
    if (!part.value.isTensor() || part.key != std::to_string(index++)) return false;
  }
  return std::ssize(arguments[0].parts) ==
         std::ranges::count(inputs_, Input::Kind::kTensor, &Input::kind);
}

void Signature::check_kind(const Input& input, const c10::IValue& value,
                           std::optional<at::ScalarType> other_dtype) {
  if (input.kind == Input::Kind::kConstant && !is_same_constant(value, input.constant)) {
    fail("{} is {}, and the export fixed it as {}. Export again with the value that you need.",
         input.name, text_of_given(value), text_of_given(input.constant));
  }
  if (input.kind == Input::Kind::kInteger && !value.isInt())
    fail("{} is {}, and must be an integer.", input.name, text_of_given(value));
  if (input.kind != Input::Kind::kTensor) return;
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    const bool is_converted =
        at::isFloatingType(input.dtype) && tensor.scalar_type() == other_dtype;
    if ((tensor.scalar_type() == input.dtype || is_converted) &&
        tensor.dim() == std::ssize(input.extents))
      return;
  }
  TensorType exported{.dtype = input.dtype};
  for (const Extent& extent : input.extents) exported.sizes.push_back(extent.sample);
  fail("{} is {}, and must have the dtype and the number of dimensions of the exported {}.",
       input.name, text_of_given(value), exported.to_string());
}

Signature::Numbers Signature::solve(Sizes sizes) const {
  Numbers values(symbols_.size(), c10::Scalar(0));
  std::vector<std::optional<Place>> solved_at(symbols_.size());
  const auto for_each_extent = [&](const auto& visit) {
    for (Place place; place.input < inputs_.size(); ++place.input, place.axis = 0) {
      for (const Extent& extent : inputs_[place.input].extents) {
        visit(extent, place);
        ++place.axis;
      }
    }
  };
  // Export allows a size to be a * symbol + b.
  for_each_extent([&](const Extent& extent, Place place) {
    if (!extent.formula || extent.formula->variables().size() != 1) return;
    const size_t number = extent.formula->variables()[0];
    if (solved_at[number]) return;
    const auto size_at = [&](int64_t value) {
      values[number] = value;
      return (*extent.formula)(values).toDouble();
    };
    const double offset = size_at(0), factor = size_at(1) - offset;
    if (factor < 1) return;
    const Symbol& symbol = symbols_[number];
    const double value = (static_cast<double>(sizes(place)) - offset) / factor;
    if (value != std::floor(value) || value < static_cast<double>(symbol.min) ||
        value > static_cast<double>(symbol.max)) {
      const bool is_open = symbol.max == std::numeric_limits<int64_t>::max();
      fail(
          "{} is {}, and the export allows {:.0f} {}{}. Export again with a Dim that has this "
          "size.",
          describe(place), sizes(place), size_at(symbol.min),
          is_open ? "and more" : fmt::format("to {:.0f}", size_at(symbol.max)),
          factor == 1 ? "" : fmt::format(" in steps of {}", factor));
    }
    values[number] = c10::Scalar(value).toLong();
    solved_at[number] = place;
  });
  for_each_extent([&](const Extent& extent, Place place) {
    const int64_t expected = extent.formula ? (*extent.formula)(values).toLong() : extent.sample;
    if (sizes(place) == expected) return;
    if (!extent.formula || extent.formula->variables().empty()) {
      fail("{} is {}, and the export fixed it as {}. To let it vary, export with dynamic_shapes.",
           describe(place), sizes(place), expected);
    }
    const size_t number = extent.formula->variables()[0];
    const Place other = solved_at[number].value_or(symbols_[number].first);
    fail("{} is {}, and must be {} since {} is {}.", describe(place), sizes(place), expected,
         describe(other), sizes(other));
  });
  return values;
}

const Signature::Condition* Signature::broken_condition(
    c10::function_ref<c10::Scalar(const Source&)> value_of) const {
  Numbers values;
  values.reserve(sources_.size());
  for (const Source& source : sources_) values.push_back(value_of(source));
  const auto broken = std::ranges::find_if(
      conditions_, [&](const Condition& each) { return each.holds(values).toDouble() == 0; });
  return broken == conditions_.end() ? nullptr : &*broken;
}

std::vector<c10::IValue> Signature::bind(std::span<const Given> arguments,
                                         std::optional<at::ScalarType> other_dtype) const {
  std::vector<c10::IValue> values(inputs_.size());
  std::vector<bool> seen(inputs_.size());
  if (is_flat(arguments)) {
    auto next = arguments[0].parts.begin();
    for (size_t index = 0; index < inputs_.size(); ++index) {
      seen[index] = inputs_[index].kind == Input::Kind::kTensor;
      if (seen[index]) values[index] = next++->value;
    }
    arguments = arguments.subspan(1);
  }
  for (size_t position = 0; const Given& argument : arguments)
    match(argument, argument.key.empty() ? std::to_string(position++) : argument.key, values, seen);
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const Input& input = inputs_[index];
    if (seen[index]) check_kind(input, values[index], other_dtype);
    if (input.kind == Input::Kind::kConstant) {
      values[index] = input.constant;
    } else if (!seen[index]) {
      fail("the input {} is missing. {}", input.name, listing());
    }
  }

  const auto size_at = [&](Place place) {
    const c10::IValue& value = values[place.input];
    return value.isTensor() ? value.toTensor().sizes()[place.axis] : value.toInt();
  };
  solve(size_at);
  const auto value_of = [&](const Source& source) -> c10::Scalar {
    const c10::IValue& value = values[source.place.input];
    if (source.kind == Source::Kind::kValue) return value.toScalar();
    if (source.kind == Source::Kind::kOffset) return value.toTensor().storage_offset();
    if (source.kind == Source::Kind::kSize) return size_at(source.place);
    return value.toTensor().strides()[source.place.axis];
  };
  if (const Condition* broken = broken_condition(value_of)) {
    std::vector<std::string> facts;
    for (const size_t number : broken->holds.variables()) {
      const Source& source = sources_[number];
      if (source.kind == Source::Kind::kStride || source.kind == Source::Kind::kOffset) continue;
      facts.push_back(
          fmt::format(", and {} is {}", describe(source.place), c10::str(value_of(source))));
    }
    fail("the graph holds only where {:.300}{:.300}. Export again with sample inputs like these.",
         broken->text, fmt::to_string(fmt::join(facts, "")));
  }
  return values;
}

}  // namespace blockgraph::detail::inline exported
