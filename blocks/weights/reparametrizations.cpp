// The keys and formulas are those of weight_norm, spectral_norm, prune and parametrizations in
// torch.nn.utils.

#include "blockgraph/blocks/weights/reparametrizations.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_weight_norm.h>
#include <ATen/ops/cosine_similarity.h>

#include <algorithm>
#include <array>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Parts = std::vector<const StoredTensor*>;

/// The roles of the parts that make one kind, in the order of Reparametrization::parts.
struct Convention {
  Reparametrization::Kind kind;
  std::array<std::string_view, 3> roles;
};

constexpr auto kConventions = std::to_array<Convention>({
    {Reparametrization::Kind::kWeightNorm, {"_v", "_g"}},
    {Reparametrization::Kind::kWeightNorm, {"original1", "original0"}},
    {Reparametrization::Kind::kSpectralNorm, {"_orig", "_u", "_v"}},
    {Reparametrization::Kind::kSpectralNorm, {"original", "0._u", "0._v"}},
    {Reparametrization::Kind::kPruning, {"_orig", "_mask"}},
});

/// Splits the key of a part into the key of its weight and its role.
std::optional<std::pair<std::string, std::string>> weight_and_role(std::string_view key) {
  constexpr std::string_view kFolder = ".parametrizations.";
  if (const size_t at = fmt::format(".{}", key).find(kFolder); at != std::string::npos) {
    const std::string_view rest = key.substr(at + kFolder.size() - 1);
    const size_t dot = rest.find('.');
    if (dot == rest.npos) return std::nullopt;
    return {{fmt::format("{}{}", key.substr(0, at), rest.substr(0, dot)),
             std::string(rest.substr(dot + 1))}};
  }
  for (const std::string_view role : {"_g", "_u", "_v", "_orig", "_mask"}) {
    if (key.ends_with(role))
      return {{std::string(key.substr(0, key.size() - role.size())), std::string(role)}};
  }
  return std::nullopt;
}

/// The axis that a weight norm keeps is the only one along which g has more than one element. It
/// is -1 where the norm is that of the whole tensor.
std::optional<int64_t> weight_norm_axis(const Parts& parts) {
  const std::vector<int64_t>& sizes = parts[0]->sizes;
  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    std::vector<int64_t> kept(sizes.size(), 1);
    kept[axis] = sizes[axis];
    if (kept == parts[1]->sizes) return axis;
  }
  return parts[1]->sizes.empty() ? std::optional<int64_t>(-1) : std::nullopt;
}

/// Returns the axes of the original that are as long as u, if the others together are as long as v.
std::vector<int64_t> spectral_norm_axes(const Parts& parts) {
  const std::vector<int64_t>& sizes = parts[0]->sizes;
  std::vector<int64_t> axes;
  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    if (sizes[axis] > 0 && parts[1]->sizes == std::vector{sizes[axis]} &&
        parts[2]->sizes == std::vector{c10::multiply_integers(sizes) / sizes[axis]})
      axes.push_back(axis);
  }
  return axes;
}

bool parts_agree(Reparametrization::Kind kind, const Parts& parts) {
  if (kind == Reparametrization::Kind::kPruning)
    return parts[0]->obstacle.empty() && parts[1]->obstacle.empty() &&
           parts[0]->sizes == parts[1]->sizes;
  if (!std::ranges::all_of(parts, c10::isFloatingType, &StoredTensor::dtype)) return false;
  return kind == Reparametrization::Kind::kWeightNorm ? weight_norm_axis(parts).has_value()
                                                      : !spectral_norm_axes(parts).empty();
}

at::Tensor spectral_normed(const Reparametrization& weight, std::span<const at::Tensor> data,
                           int64_t usual_axis) {
  const at::Tensor &original = data[0], &u = data[1], &v = data[2];
  const auto image = [&](int64_t axis) {
    return original.movedim(axis, 0).reshape({u.size(0), -1}).mv(v);
  };
  // The power iteration leaves u parallel to the image of v, along the axis that it ran on.
  const auto alignment = [&](int64_t axis) {
    return at::cosine_similarity(u, image(axis), 0).item<double>();
  };
  constexpr double kAligned = 0.5;
  constexpr double kRounding = 1e-4;
  const std::vector<int64_t> axes = spectral_norm_axes(weight.parts);
  const int64_t axis = std::ranges::count(axes, usual_axis) > 0 ? usual_axis : axes.front();
  for (const int64_t other : axes) {
    if (alignment(other) > std::max(kAligned, alignment(axis) + kRounding)) {
      safetensors::refuse(
          weight.parts[0]->file,
          fmt::format("the spectral norm of {} seems to run along axis {}, and not the usual {}. "
                      "Remove it in Python, which keeps the weight that it gives, and save again.",
                      safetensors::quote(weight.key), other, axis));
    }
  }
  return original / u.dot(image(axis));
}

}  // namespace

std::optional<std::string> weight_behind(std::string_view key) {
  auto split = weight_and_role(key);
  return split ? std::optional(std::move(split->first)) : std::nullopt;
}

std::vector<Reparametrization> find_reparametrizations(
    std::span<const StoredTensor* const> tensors) {
  std::map<std::string, std::map<std::string, const StoredTensor*, std::less<>>> roles_by_weight;
  for (const StoredTensor* stored : tensors) {
    if (const auto split = weight_and_role(stored->key))
      roles_by_weight[split->first][split->second] = stored;
  }
  for (const StoredTensor* stored : tensors) {
    // A scripted module also keeps the weight of its last forward, which may be out of date.
    if (!stored->is_aside) roles_by_weight.erase(stored->key);
  }
  std::vector<Reparametrization> found;
  for (const auto& [key, roles] : roles_by_weight) {
    for (const Convention& convention : kConventions) {
      Parts parts;
      for (const std::string_view role : convention.roles) {
        const auto part = roles.find(role);
        if (!role.empty()) parts.push_back(part == roles.end() ? nullptr : part->second);
      }
      if (parts.size() == roles.size() && std::ranges::count(parts, nullptr) == 0 &&
          parts_agree(convention.kind, parts))
        found.push_back({convention.kind, key, std::move(parts)});
    }
  }
  return found;
}

at::Tensor compute_weight(const Reparametrization& weight, const Checkpoint& checkpoint,
                          at::ScalarType dtype, int64_t usual_axis) {
  std::vector<at::Tensor> data;
  for (const StoredTensor* part : weight.parts)
    data.push_back(checkpoint.read(*part).to(at::toOpMathType(dtype)));
  if (weight.kind == Reparametrization::Kind::kPruning) return data[0] * data[1];
  if (weight.kind == Reparametrization::Kind::kWeightNorm)
    return at::_weight_norm(data[0], data[1], *weight_norm_axis(weight.parts));
  return spectral_normed(weight, data, usual_axis);
}

}  // namespace blockgraph::detail
