#include "blockgraph/blocks/cli/input_specs.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <fmt/format.h>

#include <charconv>

#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::cli {

InputSpec::InputSpec(const std::string& text) {
  const auto refuse = [&] {
    throw Error(
        fmt::format("'{:.100}' describes no input. Write its sizes as in 1x3x224x224, with a range "
                    "as in 1..8x128, or with a dtype as in 1x128:int64.",
                    text));
  };
  const size_t colon = std::min(text.find(':'), text.size());
  if (colon < text.size()) {
    for (const at::ScalarType each : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong,
                                      at::kInt, at::kShort, at::kChar, at::kByte, at::kBool}) {
      if (c10::getDtypeNames(each).first == text.substr(colon + 1)) dtype = each;
    }
    if (!dtype) refuse();
  }
  std::string_view rest = std::string_view(text).substr(0, colon);
  const auto take = [&](std::string_view token) {
    const bool is_next = rest.starts_with(token);
    if (is_next) rest.remove_prefix(token.size());
    return is_next;
  };
  const auto take_size = [&] {
    int32_t size = 0;
    const char* end = rest.data() + rest.size();
    const auto read = std::from_chars(std::to_address(rest.begin()), end, size);
    if (read.ec != std::errc() || size < 0) refuse();
    rest = {read.ptr, end};
    return size;
  };
  // A dtype alone describes a tensor without dimensions.
  for (bool more = !rest.empty() || !dtype; more; more = take("x")) {
    const int64_t least = take_size();
    sizes.emplace_back(least, take("..") ? take_size() : least);
    if (sizes.back().second < least) refuse();
  }
  if (!rest.empty()) refuse();
}

std::vector<at::Tensor> tensors_for(std::span<const std::string> specs,
                                    std::span<const at::ScalarType> dtypes) {
  std::map<std::tuple<size_t, int64_t, int64_t>, Dim> dims;
  std::vector<at::Tensor> tensors;
  for (const std::string& text : specs) {
    const InputSpec spec(text);
    const size_t input = tensors.size();
    const at::ScalarType dtype =
        spec.dtype.value_or(input < dtypes.size() ? dtypes[input] : at::kFloat);
    std::vector<Size> sizes;
    std::vector<int64_t> fixed;
    for (const auto& [least, greatest] : spec.sizes) {
      if (least == greatest) {
        sizes.emplace_back(fixed.emplace_back(least));
        continue;
      }
      const size_t axis = sizes.size();
      const Dim own(fmt::format("input{}_{}", input, axis), least, greatest);
      sizes.emplace_back(dims.try_emplace({axis, least, greatest}, own).first->second);
    }
    tensors.push_back(fixed.size() < sizes.size() ? lazy_tensor(sizes, dtype)
                      : at::isFloatingType(dtype) ? at::randn(fixed, dtype)
                                                  : at::ones(fixed, dtype));
  }
  return tensors;
}

}  // namespace blockgraph::cli
