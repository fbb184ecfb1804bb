// The part of Signature that turns the file's ranges into named dimensions.

#include <algorithm>
#include <cctype>

#include "blockgraph/blocks/exported/signature.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {

Dim Signature::dim_at(Place place, const Numbers& samples, const DimValues& largest) const {
  constexpr int64_t kOpenEnd = 64, kMostValues = 1 << 20;
  const Extent& extent = inputs_[place.input].extents[place.axis];
  const size_t number = extent.formula->variables()[0];
  const Symbol& symbol = symbols_[number];
  std::string name = fmt::format("{}_{}", inputs_[place.input].name, place.axis);
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  int64_t end = std::numeric_limits<int32_t>::max();
  if (const auto given = largest.find(name); given != largest.end()) {
    end = given->second;
  } else if (symbol.max >= end) {
    end = std::max(kOpenEnd, extent.sample);
  }

  // The conditions may allow only every few sizes, or end the range early.
  Numbers values = samples;
  const auto value_of = [&](const Source& source) -> c10::Scalar {
    const Input& input = inputs_[source.place.input];
    if (input.kind == Input::Kind::kConstant) return input.constant.toScalar();
    const auto size_of = [&](const Extent& each) {
      return each.formula ? (*each.formula)(values).toLong() : each.sample;
    };
    if (source.kind == Source::Kind::kOffset) return 0;
    if (source.kind != Source::Kind::kStride) return size_of(input.extents[source.place.axis]);
    uint64_t stride = 1;
    for (const Extent& inner : std::span(input.extents).subspan(source.place.axis + 1))
      stride *= size_of(inner);
    return static_cast<int64_t>(stride);
  };
  std::vector<int64_t> allowed;
  const int64_t first = std::max<int64_t>(symbol.min, 1);
  for (int64_t value = first; value <= symbol.max && value - first < kMostValues; ++value) {
    values[number] = value;
    const int64_t size = (*extent.formula)(values).toLong();
    if (size > end) break;
    if (broken_condition(value_of) == nullptr) allowed.push_back(size);
  }
  if (allowed.empty()) fail("the export allows no size up to {} for {}.", end, name);
  // The range is the evenly spaced run of sizes around the sample.
  auto low = std::min(std::ranges::lower_bound(allowed, extent.sample), allowed.end() - 1);
  auto high = low;
  const int64_t step = high + 1 != allowed.end() ? high[1] - high[0]
                       : low != allowed.begin()  ? low[0] - low[-1]
                                                 : 1;
  while (low != allowed.begin() && low[-1] == *low - step) --low;
  while (high + 1 != allowed.end() && high[1] == *high + step) ++high;
  return {name, *low, *high, step};
}

std::vector<at::Tensor> Signature::lazy_inputs(const DimValues& largest, at::Device device,
                                               std::optional<at::ScalarType> other_dtype) const {
  const Numbers samples =
      solve([&](Place place) { return inputs_[place.input].extents[place.axis].sample; });
  std::map<size_t, std::pair<Place, Dim>> dims;
  std::vector<at::Tensor> tensors;
  for (Place place; place.input < inputs_.size(); ++place.input, place.axis = 0) {
    const Input& input = inputs_[place.input];
    if (input.kind != Input::Kind::kTensor) continue;
    std::vector<Size> sizes;
    for (; place.axis < input.extents.size(); ++place.axis) {
      const Extent& extent = input.extents[place.axis];
      if (!extent.formula || extent.formula->variables().empty()) {
        sizes.emplace_back(extent.sample);
        continue;
      }
      const size_t number = extent.formula->variables()[0];
      if (!dims.contains(number)) dims.try_emplace(number, place, dim_at(place, samples, largest));
      const auto& [first, dim] = dims.at(number);
      if (extent.formula->variables().size() > 1 ||
          inputs_[first.input].extents[first.axis].text != extent.text) {
        fail(
            "{} follows from {} by a formula, which a named dimension cannot. Trace with tensors "
            "of fixed sizes.",
            describe(place), describe(first));
      }
      sizes.emplace_back(dim);
    }
    const at::ScalarType dtype =
        at::isFloatingType(input.dtype) ? other_dtype.value_or(input.dtype) : input.dtype;
    tensors.push_back(lazy_tensor(sizes, at::dtype(dtype).device(device)));
  }
  std::vector<std::string> names;
  for (const auto& [number, use] : dims) names.push_back(use.second.name());
  for (const auto& [name, value] : largest) {
    if (std::ranges::count(names, name) > 0) continue;
    fail("there is no dimension {}. The model has {}.", name,
         names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
  }
  return tensors;
}

}  // namespace blockgraph::detail::inline exported
