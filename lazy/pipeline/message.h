#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "blockgraph/lazy/graph/tensor_type.h"

// A message between stages is one buffer, which has a header and then the tensors' data.
namespace blockgraph::detail {

/// The tensors of one message, any of which may be undefined; nullopt if the sender has failed.
using Parcel = std::optional<std::vector<at::Tensor>>;

/// What both ends know of a message before it is sent.
struct Route {
  int tag = 0;
  int from = 0, to = 0;
  /// The types as the receiver wants them, with nullopt for a tensor that is always undefined.
  std::vector<std::optional<TensorType>> types;
  /// Equal for messages that agree in which tensors are defined and require grad, if that is known.
  std::optional<uint64_t> kind = std::nullopt;
};

/// A byte that says whether the sender is well, and then one for each tensor that says whether it
/// is defined and requires grad.
using MessageHeader = std::vector<uint8_t>;

MessageHeader header_of(const Route& route, const Parcel& parcel);
bool is_sender_well(const MessageHeader& header);
/// These two copy between the host and the buffer's device, and so wait for that.
void write_header(const MessageHeader& header, const at::Tensor& buffer);
MessageHeader read_header(const Route& route, const at::Tensor& buffer);

at::Tensor allocate_message(const Route& route, at::Device device);
/// Returns a buffer with the tensors' data and without a header. Without a parcel it holds zeros.
at::Tensor pack_tensors(const Route& route, const Parcel& parcel, at::Device device);
/// Returns tensors with the route's strides, which lie in the buffer where they can.
Parcel unpack_tensors(const Route& route, const at::Tensor& buffer, const MessageHeader& header);

}  // namespace blockgraph::detail
