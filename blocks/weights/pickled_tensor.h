#pragma once

#include <c10/core/ScalarType.h>

#include <memory>
#include <optional>
#include <unordered_map>

#include "blockgraph/blocks/weights/pickle.h"

namespace blockgraph::detail {

/// Where the bytes of one storage lie.
struct PickledStorage {
  /// The name of its record in a zip archive. The other formats have no records.
  std::string record;
  int64_t offset = 0;
  int64_t bytes = 0;
  at::ScalarType dtype = at::ScalarType::Undefined;

  bool operator==(const PickledStorage&) const = default;
};

/// Which elements of a storage a tensor shows.
struct PickledTensor {
  /// Says why the tensor cannot be read, and is empty if it can. The other fields are valid only
  /// when it is empty.
  std::string_view obstacle;
  PickledStorage storage;
  at::ScalarType dtype = at::ScalarType::Undefined;
  std::vector<int64_t> sizes, strides;
  /// The index of the first element in the storage, and one past that of the last.
  int64_t begin = 0, end = 0;
  int64_t bytes = 0;
  bool is_negated = false, is_conjugated = false;

  bool operator==(const PickledTensor&) const = default;
};

/// The pickle of a file, with what its persistent objects stand for.
struct PickledFile {
  std::unique_ptr<const Pickle> pickle;
  std::unordered_map<const Pickle::Object*, PickledStorage> storages;
  /// Only the tar format keeps tensors outside the pickle.
  std::unordered_map<const Pickle::Object*, PickledTensor> tensors;
};

inline constexpr size_t kMaxPickledDimensions = 64;

/// Returns the dtype of a class of storages, such as torch.FloatStorage, or of a name such as
/// torch.uint16. It is Undefined for any other name.
at::ScalarType dtype_named(std::string_view name);

/// libtorch pickles a list or a dict inside a call that records its type. This returns what is
/// inside such a call, and any other object as it is.
const Pickle::Object& without_type_tag(const Pickle::Object* object);

/// Completes a tensor whose storage, dtype, sizes, strides and `begin` are set, or gives it an
/// obstacle if it does not lie within its storage.
PickledTensor within_storage(PickledTensor tensor);

/// Returns the tensor that Python would make of `object`, or nothing if it would make no tensor.
/// A Parameter, a subclass and a tensor with attributes count as their data.
std::optional<PickledTensor> tensor_of(const Pickle::Object& object, const PickledFile& file);

}  // namespace blockgraph::detail
