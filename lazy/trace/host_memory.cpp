#include "blockgraph/lazy/trace/host_memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/lazy/trace/recorder.h"

namespace blockgraph::detail {
namespace {

at::Tensor copy_bytes(const std::byte* data, size_t bytes) {
  at::Tensor copy = at::detail::empty_cpu({static_cast<int64_t>(bytes)}, at::kByte);
  std::memcpy(copy.mutable_data_ptr(), data, bytes);
  return copy;
}

bool is_zero(const std::byte* data, size_t bytes) {
  return data[0] == std::byte{0} && std::memcmp(data, data + 1, bytes - 1) == 0;
}

}  // namespace

at::Tensor HostMemory::back(const c10::OperatorHandle& op, const at::Tensor& result,
                            ValueId value) {
  const OpFacts facts = facts_of(op);
  const bool uninitialised = facts.is("empty");
  if ((!uninitialised && !facts.is("zeros")) || !result.is_cpu()) return result;
  const size_t bytes = result.storage().nbytes();
  if (bytes == 0 || (bytes > kMaxBytes && result.dim() > 1)) return result;
  void* memory = std::calloc(bytes, 1);
  if (memory == nullptr) return result;
  watched_[value] = {.value = value,
                     .data = static_cast<std::byte*>(memory),
                     .bytes = bytes,
                     .uninitialised = uninitialised};
  return over_storage(result, make_backed_storage({memory, &std::free}, bytes));
}

at::Tensor HostMemory::borrow(const at::Tensor& original, ValueId value) {
  if (!original.has_storage() || is_lazy(original) || original.storage().allocator() != nullptr)
    return {};
  const RealOps real;
  at::Tensor copy = copy_with_storage(original);
  if (original.is_cpu() && original.numel() > 0) {
    watched_[value] = {.value = value,
                       .data = static_cast<const std::byte*>(original.storage().data()),
                       .bytes = original.storage().nbytes(),
                       .seen = as_bytes(copy.storage()),
                       .borrowed = true};
  }
  return copy;
}

HostMemory::Watched* HostMemory::find(const GraphData& graph, ValueId value) {
  const auto found = watched_.find(graph[value].view_of.value_or(value));
  return found == watched_.end() ? nullptr : &found->second;
}

void HostMemory::catch_up(Recorder& recorder, ValueId value, const at::Tensor& lazy) {
  Watched* memory = find(recorder.graph, value);
  if (memory == nullptr) return;
  const bool same =
      memory->seen.defined()
          ? std::memcmp(memory->data, memory->seen.const_data_ptr(), memory->bytes) == 0
          : is_zero(memory->data, memory->bytes);
  if (same && !std::exchange(memory->uninitialised, false)) return;
  if (memory->closed) {
    recorder.refuse(
        "uses a tensor that was written through a pointer after an op had changed it. "
        "Finish writing through the pointer first.");
    return;
  }
  NodeData node = aten_node("zero_", "", {memory->value});
  if (!same) {
    memory->uninitialised = false;
    memory->seen = copy_bytes(memory->data, memory->bytes);
    const TensorType type = recorder.graph[memory->value].type;
    const at::Tensor layout = make_lazy(type.sizes, type.strides, type.dtype, at::kCPU);
    const ValueId constant =
        recorder.read(recorder.add_literal(over_storage(layout, memory->seen.storage())));
    node = aten_node("copy_", "", {memory->value, constant}, {false});
  }
  node.writes = {memory->value};
  if (value == memory->value && has_type(lazy, recorder.graph[value].type)) {
    node.results = {recorder.bindings.define(lazy)};
  }
  recorder.emit(std::move(node));
}

bool HostMemory::follow_overwrite(Recorder& recorder, const c10::OperatorHandle& op,
                                  const Stack& arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  Watched* memory = find(recorder.graph, recorder.bindings.value_of(self));
  if (memory == nullptr || memory->borrowed || memory->closed ||
      !self.is_non_overlapping_and_dense() || self.nbytes() != memory->bytes) {
    return false;
  }
  if (memory->bytes > kMaxFollowedBytes) {  // Weight init, which this spares reading the pages.
    poison(self.storage(), kNoData);
    watched_.erase(ValueId(memory->value));
    return false;
  }
  const OpFacts facts = facts_of(op);
  if (!facts.is("zero_") && (!facts.is("fill_") || !arguments[1].isScalar())) {
    memory->uninitialised = false;
    return false;
  }
  // Forward may hold a pointer from before the op, and go on writing through it.
  const RealOps real;
  at::from_blob(self.storage().mutable_data(), {self.numel()}, self.scalar_type())
      .fill_(arguments.size() > 1 ? arguments[1].toScalar() : 0);
  memory->seen = copy_bytes(memory->data, memory->bytes);
  memory->uninitialised = false;
  return true;
}

void HostMemory::before_node(Recorder& recorder, const c10::OperatorHandle& op,
                             const Stack& arguments, const Stack& results, const Effects& effects) {
  if (watched_.empty()) return;
  bool only_views = effects.written.empty() && !results.empty();
  for_each_tensor(results, [&](const at::Tensor& result) {
    only_views &= recorder.bindings.knows_storage(result);
  });
  if (only_views) return;

  if (facts_of(op).has(Fact::kOverwrites) && follow_overwrite(recorder, op, arguments)) return;
  for_each_tensor(arguments, [&](const at::Tensor& argument) {
    catch_up(recorder, recorder.bindings.value_of(argument), argument);
  });
  for (const at::Tensor& written : effects.written) {
    for_each_tensor(arguments, [&](const at::Tensor& argument) {
      Watched* memory = find(recorder.graph, recorder.bindings.value_of(argument));
      if (memory == nullptr || memory->closed || !same_storage(argument, written)) return;
      memory->closed = true;
      poison(argument.storage(), kNoData);
    });
  }
}

bool HostMemory::is_open(const GraphData& graph, ValueId value) {
  const Watched* memory = find(graph, value);
  return memory != nullptr && !memory->closed && !memory->borrowed;
}

void HostMemory::open(const GraphData& graph, ValueId value, const at::Storage& storage,
                      const at::Storage& contents) {
  const ValueId base = graph[value].view_of.value_or(value);
  const size_t bytes = storage.nbytes();
  if (bytes == 0 || contents.nbytes() != bytes ||
      std::cmp_not_equal(bytes_of(graph[base].type), bytes))
    return;
  // Pointers that have been handed out stay valid.
  if (const Watched* earlier = find(graph, value);
      earlier != nullptr && earlier->bytes == bytes && !earlier->borrowed) {
    reopen_to_pointers(storage);
    std::memcpy(storage.mutable_data(), contents.data(), bytes);
  } else {
    open_to_pointers(storage, contents);
  }
  const auto* data = static_cast<const std::byte*>(storage.data());
  watched_[base] = {.value = base, .data = data, .bytes = bytes, .seen = copy_bytes(data, bytes)};
}

bool HostMemory::was_written_by_an_op(ValueId value) const {
  const auto found = watched_.find(value);
  return found != watched_.end() && found->second.closed;
}

}  // namespace blockgraph::detail
