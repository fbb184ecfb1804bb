#pragma once

#include <memory>

#include "blockgraph/lazy/graph/tensor_type.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"

namespace blockgraph::detail {

class Recipe;
struct Shards;
class GradientMark;
using HostPages = std::unique_ptr<void, void (*)(void*)>;

/// While one lives, the lazy storages that this thread makes belong to one recording.
class Session {
 public:
  Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();
};
/// A number that tells this thread's Session from all others, or 0 if there is none.
uint64_t current_session();

/// What `lazy_tensor` was given for a tensor with named dimensions, and the type that it made.
struct NamedShape {
  std::vector<Size> sizes;
  at::TensorOptions options;
  TensorType type;
};

/// What marks a storage as lazy. A lazy tensor is a plain TensorImpl on its real device over such
/// a storage, so that libtorch's own view ops work on it.
struct LazyState {
  /// The recording that made it; 0 for none.
  uint64_t session = 0;
  /// Memory that forward may fill through a pointer; see host_memory.h.
  HostPages host{nullptr, nullptr};
  /// Or the real memory that it stands for; see `open_to_pointers`.
  at::Storage values;
  /// For a deferred tensor, how to compute it, and its storage's number in that graph.
  std::shared_ptr<Recipe> recipe;
  uint32_t recipe_storage = 0;
  std::unique_ptr<const NamedShape> named;
  /// For a sharded parameter, see shards.h.
  std::shared_ptr<Shards> shards;
  /// For the lazy gradient of a sharded parameter, see shards.h.
  std::shared_ptr<GradientMark> mark;
  /// For a tensor that this rank leaves to others, why it has no data here. It continues "which ".
  std::string_view absence;
};

/// False for a sparse, a quantized or a oneDNN tensor, which stays real while tracing.
inline bool has_lazy_form(const at::Tensor& tensor) {
  return tensor.has_storage() && !tensor.is_quantized();
}

/// Returns the state of a lazy storage, or null for a real one.
LazyState* lazy_state(const at::Storage& storage);
LazyState* lazy_state(const at::Tensor& tensor);

/// Belongs to this thread's recording, if there is one.
at::Storage make_lazy_storage(size_t bytes, at::Device device);
/// Lazy all the same, but open to pointers until it is poisoned.
at::Storage make_backed_storage(HostPages pages, size_t bytes);
at::Tensor make_lazy(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                     at::Device device);
/// A lazy tensor over a storage of its own, laid out as `like` is.
at::Tensor lazy_like(const at::Tensor& like, at::Device device);

/// Lets pointers into the lazy `storage` lead to `values`. It stays lazy to every op.
void open_to_pointers(const at::Storage& storage, const at::Storage& values);
/// Lets pointers into a poisoned storage lead to its host pages or its values again.
void reopen_to_pointers(const at::Storage& storage);

/// Makes any access to the data throw `message`.
void poison(const at::Storage& storage, std::string_view message);
inline constexpr std::string_view kNoData =
    "this tensor is lazy: it has a shape and no data. Pass it to trace() only.";
/// Whether libtorch threw `error` because something asked for a lazy tensor's data.
bool is_data_access(const std::exception& error);

}  // namespace blockgraph::detail
