#include "blockgraph/lazy/inference/weight_store.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/embedding.h>

#include <cmath>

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

void point_at(PendingValue& product, const SmallMatrix& matrix, int64_t first_row) {
  using Element = kernels::Matrix::Element;
  const at::Tensor& values = matrix.values;
  product.weights.data = static_cast<const std::byte*>(values.const_data_ptr()) +
                         first_row * values.size(1) * values.element_size();
  product.weights.element = matrix.scales.defined() ? Element::kInt8 : Element::kBFloat16;
  if (matrix.scales.defined())
    product.weights.scales = matrix.scales.const_data_ptr<float>() + first_row;
  product.weights_memory = values.storage();
  product.weights_scales = matrix.scales;
}

}  // namespace

SmallMatrix::SmallMatrix(const at::Tensor& matrix, at::ScalarType dtype)
    : values(at::detail::empty_cpu(matrix.sizes(), dtype)) {
  const int64_t columns = matrix.size(1);
  if (dtype == at::kChar) scales = at::detail::empty_cpu({matrix.size(0), 1}, at::kFloat);
  kernels::run_tasks(matrix.size(0), kernels::threads_for(matrix.numel()), [&](int64_t r) {
    const std::span row(matrix.const_data_ptr<float>() + r * columns, columns);
    if (dtype == at::kChar) {
      scales.data_ptr<float>()[r] = round_to_int8(row, values.data_ptr<int8_t>() + r * columns);
    } else {
      std::ranges::copy(row, values.data_ptr<at::BFloat16>() + r * columns);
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
    /// The weight's first element, rows and columns, and the dtype, which is kFloat for Winograd's.
    std::tuple<const void*, int64_t, int64_t, at::ScalarType> key;
    std::optional<SmallMatrix> small;
    std::shared_ptr<const std::vector<float>> winograd;
  };

  c10::weak_intrusive_ptr<at::StorageImpl> storage;
  std::mutex mutex;
  std::vector<Form> all;
};

void WeightStore::add(const at::Tensor& tensor, at::ScalarType dtype) {
  weights_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            std::pair(WeakTensor(tensor.getIntrusivePtr()), dtype));
}

std::optional<at::ScalarType> WeightStore::dtype_of(const at::Tensor& tensor) const {
  auto found = weights_.find(tensor.unsafeGetTensorImpl());
  if (found == weights_.end() && tensor.is_view())
    found = weights_.find(tensor._base().unsafeGetTensorImpl());
  return found != weights_.end() ? std::optional(found->second.second) : std::nullopt;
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
    if (!watch_pointers(storage, before_write_)) return nullptr;
    entry = marked->insert_or_assign(key, Marked{storage.getWeakStorageImpl()}).first;
  }
  std::shared_ptr<Forms> forms = entry->second.forms.lock();
  if (!forms) entry->second.forms = forms = std::make_shared<Forms>(entry->second.storage);
  return forms_[key] = forms;
}

bool WeightStore::give(PendingValue& product, const at::Tensor& weight, int64_t rows) {
  // More than these for one storage would be slices that change with the input.
  constexpr size_t kMostForms = 8;
  const int64_t columns = weight.numel() / rows;
  product.weights = {.rows = rows, .columns = columns};
  if (const SmallMatrix* matrix = held(weight)) {
    point_at(product, *matrix, weight.storage_offset() / columns);
    return true;
  }
  product.weights.data = weight.const_data_ptr();
  product.weights_memory = weight.storage();
  const bool linear = product.kind == PendingValue::Kind::kLinear;
  const at::ScalarType dtype = linear ? *dtype_of(weight) : at::kFloat;
  if (linear ? dtype == at::kFloat : !kernels::suits_winograd(product.windows, rows))
    return tells_of_pointers() && forms_of(weight.storage()) != nullptr;
  const std::shared_ptr<Forms> forms = forms_of(weight.storage());
  if (!forms) return false;

  const std::scoped_lock lock(forms->mutex);
  const std::tuple key(product.weights.data, rows, columns, dtype);
  auto form = std::ranges::find(forms->all, key, &Forms::Form::key);
  if (form == forms->all.end()) {
    Forms::Form made{key};
    if (linear) {
      made.small.emplace(weight.as_strided({rows, columns}, {columns, 1}), dtype);
    } else {
      made.winograd =
          std::make_shared<std::vector<float>>(kernels::winograd_weights(product.weights));
    }
    if (forms->all.size() == kMostForms) forms->all.pop_back();
    form = forms->all.insert(forms->all.begin(), std::move(made));
  }
  product.winograd = form->winograd;
  if (linear) point_at(product, *form->small, 0);
  return linear || tells_of_pointers();
}

}  // namespace blockgraph::detail
