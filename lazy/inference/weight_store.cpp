#include "blockgraph/lazy/inference/weight_store.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/embedding.h>

#include <bit>
#include <cmath>
#include <numeric>

#include "blockgraph/lazy/kernels/tasks.h"
#include "blockgraph/lazy/tensor/pointer_watch.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

/// Returns the row's scale, which is NaN if a weight is not finite.
float round_to_int8(std::span<const float> row, int8_t* to) {
  float largest = 0;
  for (const float weight : row)
    largest = std::isfinite(weight) ? std::max(largest, std::abs(weight)) : NAN;
  const float scale = largest / 127;
  const bool usable = std::isnormal(scale);
  for (const float weight : row)
    *to++ = static_cast<int8_t>(usable ? std::lrint(weight / scale) : 0);
  return scale;
}

SmallRows rows_of(const SmallMatrix& matrix, int64_t first, int64_t rows) {
  using Element = kernels::Matrix::Element;
  const at::Tensor& values = matrix.values;
  const bool is_scaled = matrix.scales.defined();
  return {{static_cast<const std::byte*>(values.const_data_ptr()) +
               first * values.size(1) * values.element_size(),
           rows, values.size(1), is_scaled ? Element::kInt8 : Element::kBFloat16,
           is_scaled ? matrix.scales.const_data_ptr<float>() + first : nullptr,
           is_scaled ? matrix.sums.const_data_ptr<int32_t>() + first : nullptr},
          matrix};
}

/// A weight's version and some of its elements. They show a write that its storage's mark misses,
/// as when new weights are copied in through a pointer that was taken earlier.
using Fingerprint = std::array<uint32_t, 17>;

Fingerprint fingerprint_of(const at::Tensor& weight) {
  Fingerprint print{};
  const auto* data = weight.const_data_ptr<float>();
  for (int64_t i = 0; i < 16; ++i)
    print.at(i) = std::bit_cast<uint32_t>(data[(weight.numel() - 1) * i / 15]);
  if (!weight.is_inference()) print.back() = weight._version();
  return print;
}

/// Returns a convolution's filters as rows of [words, taps, channels of a word].
at::Tensor in_order_of_words(const at::Tensor& weight, at::ScalarType dtype) {
  const int64_t together = dtype == at::kChar ? 4 : 2;
  const int64_t channels = weight.size(1);
  const at::Tensor padded = at::constant_pad_nd(
      weight.flatten(2), {0, 0, 0, kernels::round_up(channels, together) - channels});
  return padded.unflatten(1, {-1, together}).transpose(2, 3).flatten(1).contiguous();
}

}  // namespace

void SmallRows::to_words() {
  using Element = kernels::Matrix::Element;
  matrix.element = matrix.element == Element::kInt8 ? Element::kQuads : Element::kPairs;
  matrix.columns /= kernels::Matrix::channels_in(matrix.element);
}

SmallMatrix::SmallMatrix(const at::Tensor& matrix, at::ScalarType dtype)
    : values(at::detail::empty_cpu(matrix.sizes(), dtype)) {
  const int64_t columns = matrix.size(1);
  if (dtype == at::kChar) {
    scales = at::detail::empty_cpu({matrix.size(0), 1}, at::kFloat);
    sums = at::detail::empty_cpu({matrix.size(0)}, at::kInt);
  }
  kernels::run_ranges(matrix.size(0), 1, matrix.numel(), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const std::span row(matrix.const_data_ptr<float>() + r * columns, columns);
      if (dtype == at::kChar) {
        int8_t* integers = values.data_ptr<int8_t>() + r * columns;
        scales.data_ptr<float>()[r] = round_to_int8(row, integers);
        sums.data_ptr<int32_t>()[r] = std::accumulate(integers, integers + columns, 0);
      } else {
        std::ranges::copy(row, values.data_ptr<at::BFloat16>() + r * columns);
      }
    }
  });
}

at::Tensor SmallMatrix::rows(const at::Tensor& indices) const {
  const auto pick = [&](const at::Tensor& all) {
    return indices.defined() ? at::embedding(all, indices) : all;
  };
  at::Tensor floats = pick(values).to(at::kFloat);
  if (scales.defined()) floats.mul_(pick(scales));
  return floats;
}

/// What has been derived from one storage. A storage has one mark to tell of writes, so all stores
/// of a process share this.
struct WeightStore::Forms {
  struct Form {
    /// The weight's first element, its rows, columns and taps, and the smaller dtype.
    std::tuple<const void*, int64_t, int64_t, int64_t, at::ScalarType> key;
    Fingerprint fingerprint;
    SmallMatrix small;
  };

  c10::weak_intrusive_ptr<at::StorageImpl> storage;
  std::mutex mutex;
  std::vector<Form> all;
};

void WeightStore::add(const at::Tensor& tensor, at::ScalarType dtype) {
  weights_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            std::pair(WeakTensor(tensor.getIntrusivePtr()), dtype));
  stores_any_ |= dtype != at::kFloat;
  if (tensor.has_storage()) by_storage_[storage_of(tensor)] = tensor.unsafeGetTensorImpl();
}

at::ScalarType WeightStore::dtype_of(const at::Tensor& tensor, at::ScalarType precision) const {
  const std::optional<at::ScalarType> stored =
      stores_any_ || precision != at::kFloat ? find(tensor) : std::nullopt;
  return stored && (stored == at::kFloat || tensor.dim() > 2) ? precision
                                                              : stored.value_or(at::kFloat);
}

std::optional<at::ScalarType> WeightStore::find(const at::Tensor& tensor) const {
  auto found = weights_.find((tensor.is_view() ? tensor._base() : tensor).unsafeGetTensorImpl());
  if (found == weights_.end()) found = weights_.find(tensor.unsafeGetTensorImpl());
  if (found != weights_.end()) return found->second.second;
  const auto sharer = by_storage_.find(storage_of(tensor));
  if (sharer == by_storage_.end()) return std::nullopt;
  const auto& [weak, dtype] = weights_.at(sharer->second);
  const at::Tensor weight(weak.lock());
  return weight.defined() && storage_of(weight) == sharer->first ? std::optional(dtype)
                                                                 : std::nullopt;
}

void WeightStore::hold(const at::Tensor& deferred, SmallMatrix matrix) {
  held_.insert_or_assign(storage_of(deferred), std::pair(deferred.storage(), std::move(matrix)));
}

const SmallMatrix* WeightStore::held(const at::Tensor& tensor) const {
  if (held_.empty()) return nullptr;
  const auto found = held_.find(storage_of(tensor));
  return found != held_.end() ? &found->second.second : nullptr;
}

std::shared_ptr<WeightStore::Forms> WeightStore::forms_of(const at::Storage& storage) {
  struct Marked {
    c10::weak_intrusive_ptr<at::StorageImpl> storage;
    std::weak_ptr<Forms> forms;
  };
  static std::mutex mutex;
  static auto* const marked = new std::unordered_map<const at::StorageImpl*, Marked>;
  static size_t pruned_size = 0;
  const std::scoped_lock lock(mutex);
  const at::StorageImpl* key = storage.unsafeGetStorageImpl();
  auto entry = marked->find(key);
  if (entry == marked->end() || !is_watched(storage)) {
    if (marked->size() > 2 * pruned_size) {
      std::erase_if(*marked, [](const auto& each) { return each.second.storage.expired(); });
      pruned_size = marked->size();
    }
    if (forms_.size() >= weights_.size())
      std::erase_if(forms_, [](const auto& each) { return each.second->storage.expired(); });
    forms_.erase(key);
    if (!watch_pointers_for_long(storage)) return nullptr;
    entry = marked->insert_or_assign(key, Marked{storage.getWeakStorageImpl()}).first;
  }
  std::shared_ptr<Forms> forms = entry->second.forms.lock();
  if (!forms) entry->second.forms = forms = std::make_shared<Forms>(entry->second.storage);
  return forms_[key] = forms;
}

std::optional<SmallRows> WeightStore::small(const at::Tensor& weight, int64_t rows,
                                            at::ScalarType precision) {
  // More than these for one storage would be slices that change with the input.
  constexpr size_t kMostForms = 8;
  const int64_t columns = weight.numel() / rows;
  if (const SmallMatrix* matrix = held(weight)) {
    if (matrix->values.size(1) != columns || weight.storage_offset() % columns != 0 ||
        weight.storage_offset() + weight.numel() > matrix->values.numel())
      return std::nullopt;
    return rows_of(*matrix, weight.storage_offset() / columns, rows);
  }
  const at::ScalarType dtype = dtype_of(weight, precision);
  if (dtype == at::kFloat) return std::nullopt;
  const Fingerprint fingerprint = fingerprint_of(weight);
  const std::shared_ptr<Forms> forms = forms_of(weight.storage());
  if (!forms) return std::nullopt;

  const std::scoped_lock lock(forms->mutex);
  const int64_t taps = weight.dim() > 2 ? columns / weight.size(1) : 0;
  const std::tuple key(weight.const_data_ptr(), rows, columns, taps, dtype);
  std::erase_if(forms->all, [&](const Forms::Form& each) {
    return each.key == key && each.fingerprint != fingerprint;
  });
  auto form = std::ranges::find(forms->all, key, &Forms::Form::key);
  if (form == forms->all.end()) {
    if (forms->all.size() == kMostForms) forms->all.pop_back();
    form =
        forms->all.insert(forms->all.begin(),
                          {key, fingerprint,
                           SmallMatrix(taps > 0 ? in_order_of_words(weight, dtype)
                                                : weight.as_strided({rows, columns}, {columns, 1}),
                                       dtype)});
  }
  return rows_of(form->small, 0, rows);
}

}  // namespace blockgraph::detail
