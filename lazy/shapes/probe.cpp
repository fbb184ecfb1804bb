#include "blockgraph/lazy/shapes/probe.h"

#include <ATen/Context.h>

#include <mutex>
#include <unordered_map>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/graph/modes.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/shapes/stand_ins.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr size_t kMaxCached = 4096;

std::string cache_key(const c10::OperatorHandle& op, const Stack& stack) {
  const Modes modes = Modes::current();
  std::string key =
      fmt::format("{} {} {}", c10::toString(op.operator_name()), modes.grad,
                  c10::str(modes.autocast[0], modes.autocast[1], modes.default_dtype));
  for (const c10::IValue& argument : stack) {
    key += '|';
    bool tensors = false;
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      const TensorType type = TensorType::of(tensor);
      key += fmt::format("{}{}{}", type.to_string(), type.strides, type.requires_grad);
      tensors = true;
    });
    if (!tensors) key += argument.isTensor() ? "None" : c10::str(argument);
  }
  return key;
}

/// The results' types, if they are all there is to know: no lists, no aliases, nothing resized.
std::optional<std::vector<TensorType>> plain_types(const c10::OperatorHandle& op,
                                                   const Stack& results) {
  if (op.schema().is_mutable()) return std::nullopt;
  std::vector<TensorType> types;
  for (const c10::IValue& result : results) {
    if (!result.isTensor() || !result.toTensor().defined()) return std::nullopt;
    if (result.toTensor().use_count() > 1 || result.toTensor().storage().use_count() > 1)
      return std::nullopt;
    types.push_back(TensorType::of(result.toTensor()));
  }
  return types;
}

void run_on_zeros(const c10::OperatorHandle& op, Stack& stack) {
  const std::string name = c10::toString(op.operator_name());
  size_t bytes = 0;
  at::Device device = at::kCPU;
  for_each_tensor(stack, [&](const at::Tensor& tensor) {
    if (is_lazy(tensor)) bytes += tensor.storage().nbytes();
    if (device.is_cpu()) device = tensor.device();
  });
  if (bytes > kMaxProbeBytes) {
    throw ProbeFailure(
        fmt::format("{} has no shape rule, and running it on zeros would take {}, past the limit "
                    "of {}. Give it "
                    "one with set_shape_rule.",
                    name, byte_size(static_cast<int64_t>(bytes)), byte_size(kMaxProbeBytes)));
  }
  log(LogLevel::kPhases, "{} has no shape rule: running it on {} of zeros", name,
      byte_size(static_cast<int64_t>(bytes)));

  const RealOps real;
  std::optional<GeneratorGuard> generator;
  if (op.hasTag(at::Tag::nondeterministic_seeded) || !is_aten(op)) {
    generator.emplace(at::globalContext().defaultGenerator(is_absent(device) ? at::kCPU : device));
  }
  try {
    run_on_stand_ins(op, stack, StandIns::kZeros, [&](Stack& zeros) { op.callBoxed(zeros); });
  } catch (const c10::Error& error) {
    throw ProbeFailure(fmt::format(
        "{} ({} has no shape rule, so it ran on zeros. If those are the cause, give it one with "
        "set_shape_rule.)",
        message_of(error), name));
  }
}

}  // namespace

void probe(const c10::OperatorHandle& op, Stack& stack) {
  static std::mutex mutex;
  static std::unordered_map<std::string, std::vector<TensorType>> cache;
  std::string key = cache_key(op, stack);
  {
    const std::scoped_lock lock(mutex);
    if (const auto known = cache.find(key); known != cache.end()) {
      log(LogLevel::kPhases, "{} has no shape rule: taking the types of its last run on zeros",
          c10::toString(op.operator_name()));
      stack.clear();
      for (const TensorType& type : known->second) {
        const at::Tensor tensor = make_lazy(type.sizes, type.strides, type.dtype, type.device);
        if (type.requires_grad) require_grad_as_non_leaf(tensor);
        stack.emplace_back(tensor);
      }
      return;
    }
  }
  const Stack arguments = stack;  // Held, so that a result that aliases one shows as shared.
  run_on_zeros(op, stack);
  if (auto types = plain_types(op, stack)) {
    const std::scoped_lock lock(mutex);
    if (cache.size() == kMaxCached) cache.clear();
    cache.emplace(std::move(key), std::move(*types));
  }
}

}  // namespace blockgraph::detail
