#include "blockgraph/lazy/shapes/infer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_map>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/shapes/probe.h"
#include "blockgraph/lazy/shapes/rules.h"
#include "blockgraph/lazy/shapes/stand_ins.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"

namespace blockgraph::detail {
namespace {

using c10::DispatchKey;
using Op = c10::OperatorHandle;

bool returns_tensors(const Op& op) {
  return std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
    return result.type()->str().find("Tensor") != std::string::npos;
  });
}

bool is_view(const Op& op) {
  if (op.hasTag(at::Tag::inplace_view)) return !facts_of(op).has(Fact::kResizes);
  const auto& results = op.schema().returns();
  return is_aten(op) && !results.empty() && results[0].alias_info() != nullptr &&
         !results[0].alias_info()->isWrite();
}

void apply_rule(const Op& op, const ShapeRule& rule, Stack& stack) {
  const Tensors tensors = rule(stack);
  const auto& results = op.schema().returns();
  if (results.size() == 1 && results[0].type()->kind() == c10::TypeKind::ListType) {
    stack = {tensors};
    return;
  }
  stack.assign(tensors.begin(), tensors.end());
  // Fused attention also returns lengths, which only its backward reads.
  for (size_t i = 0; is_aten(op) && i < results.size() && i <= stack.size(); ++i) {
    if (results[i].type()->kind() == c10::TypeKind::IntType)
      stack.emplace(stack.begin() + static_cast<int64_t>(i), 0);
  }
  TORCH_CHECK(stack.size() == results.size(), "the shape rule of ", op.operator_name(), " gave ",
              tensors.size(), " tensors, but the op returns ", results.size());
}

/// False if the kernel turns out to need what a lazy tensor lacks.
template <class Kernel>
bool attempt(Stack& stack, Kernel kernel) {
  Stack copy = stack;
  try {
    kernel(copy);
  } catch (const c10::NotImplementedError&) {
    return false;
  } catch (const NeedsData&) {
    return false;
  } catch (const c10::Error& error) {
    if (is_data_access(error) || error.msg().find("meta tensor") != std::string::npos) return false;
    throw;
  }
  stack = std::move(copy);
  return true;
}

void run_meta_kernel(const Op& op, Stack& stack) {
  const RealOps real;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  run_on_stand_ins(op, stack, StandIns::kMeta,
                   [&](Stack& meta) { op.callBoxedForDispatchKey(DispatchKey::Meta, meta); });
}

/// Some Meta kernels fail on an empty tensor that the real one takes, as index_add's does. So there
/// the real one decides.
bool try_meta_kernel(const Op& op, Stack& stack) {
  try {
    return attempt(stack, [&](Stack& copy) { run_meta_kernel(op, copy); });
  } catch (const c10::Error&) {
    const std::exception_ptr refusal = std::current_exception();
    bool has_empty = false;
    for_each_tensor(stack, [&](const at::Tensor& tensor) { has_empty |= tensor.numel() == 0; });
    if (!has_empty) throw;
    try {
      probe(op, stack);
    } catch (const c10::Error&) {
      std::rethrow_exception(refusal);
    }
    return true;
  }
}

bool run_composite_kernel(const Op& op, Stack& stack) {
  for (const DispatchKey key : {DispatchKey::CompositeExplicitAutograd,
                                DispatchKey::CompositeExplicitAutogradNonFunctional}) {
    if (!op.hasKernelForDispatchKey(key)) continue;
    return attempt(stack, [&](Stack& copy) { op.callBoxedForDispatchKey(key, copy); });
  }
  return false;
}

/// An in-place op with no kernel that runs here: its arguments keep their types.
void return_written(const Op& op, Stack& stack) {
  if (op.hasTag(at::Tag::pointwise) || facts_of(op).is("copy_")) {
    const at::IntArrayRef sizes = stack[0].toTensor().sizes();
    for_each_tensor(stack, [&](const at::Tensor& other) {
      const auto broadcast = at::infer_size_dimvector(sizes, other.sizes());
      TORCH_CHECK(sizes.equals(broadcast), "output with shape ", sizes,
                  " doesn't match the broadcast shape ", broadcast);
    });
  }
  stack.resize(op.schema().returns().size());
}

bool is_in_place(const Op& op) {
  const auto& schema = op.schema();
  if (!schema.is_mutable() || op.hasTag(at::Tag::inplace_view)) return false;
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return false;
  return schema.returns().empty() ||
         (schema.returns().size() == 1 && schema.returns()[0].alias_info() != nullptr &&
          schema.is_mutable({c10::SchemaArgType::input, 0}));
}

void make_empty(const Op& op, Stack& stack) {
  const bool strided = facts_of(op).is("empty_strided");
  const size_t options = strided ? 2 : 1;
  const auto dtype = c10::dtype_or_default(stack[options].toOptional<at::ScalarType>());
  const auto device = c10::device_or_default(stack[options + 2].toOptional<at::Device>());
  if (c10::layout_or_default(stack[options + 1].toOptional<at::Layout>()) != at::kStrided) {
    throw NeedsData("makes a tensor that is not strided");
  }
  const at::DimVector sizes = stack[0].toDimVector();
  if (strided) {
    stack = {make_lazy(sizes, stack[1].toDimVector(), dtype, device)};
  } else {
    stack = {lazy_like(
        at::detail::empty_meta(sizes, dtype, stack[5].toOptional<at::MemoryFormat>()), device)};
  }
}

/// How many of the last arguments are out= tensors.
size_t count_outs(const Op& op) {
  return std::ranges::count_if(op.schema().arguments(), [](const c10::Argument& argument) {
    return argument.is_out() && argument.type()->kind() == c10::TypeKind::TensorType;
  });
}

/// The overload that returns what `op` writes to its out= tensors.
std::optional<Op> functional_variant(const Op& op) {
  const size_t outs = count_outs(op);
  if (outs == 0 || !is_aten(op)) return std::nullopt;
  thread_local std::unordered_map<Op, std::optional<Op>> known;
  const auto [entry, is_new] = known.try_emplace(op);
  if (!is_new) return entry->second;
  const auto inputs =
      std::span(op.schema().arguments()).first(op.schema().arguments().size() - outs);
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name != op.operator_name().name) continue;
    const auto other = c10::Dispatcher::singleton().findSchema(name);
    if (other && other->schema().returns().size() == outs &&
        std::ranges::equal(other->schema().arguments(), inputs, same)) {
      entry->second = other;
    }
  }
  return entry->second;
}

Arguments without_outs(const Op& op, const Stack& stack) {
  return Arguments(stack).slice(0, stack.size() - count_outs(op));
}

void return_outs(Stack& stack, Arguments results) {
  stack.erase(stack.begin(), stack.end() - std::ssize(results));
  for (size_t i = 0; i < stack.size(); ++i) resize_like(stack[i].toTensor(), results[i].toTensor());
}

/// With `by_rule`, only if that takes no composite kernel, which may well call `op` in turn.
bool infer_from_functional(const Op& op, Stack& stack, bool by_rule) {
  thread_local bool entered = false;
  const auto functional = functional_variant(op);
  if (!functional) return false;
  Stack results = without_outs(op, stack).vec();
  if (by_rule ? !find_rule(*functional, results) : entered) return false;
  const auto leave = c10::make_scope_exit([was = std::exchange(entered, true)] { entered = was; });
  functional->callBoxed(results);
  return_outs(stack, results);
  return true;
}

bool infer_pointwise(const Op& op, Stack& stack) {
  if (!op.hasTag(at::Tag::pointwise) || op.schema().returns().size() != 1) return false;
  const c10::IValue result = pointwise_result(op, without_outs(op, stack));
  if (count_outs(op) == 0) {
    stack = {result};
  } else {
    return_outs(stack, result);
  }
  return true;
}

bool has_dynamic_shape(const Op& op) {
  return op.hasTag(at::Tag::dynamic_output_shape) || facts_of(op).has(Fact::kUntaggedDynamicShape);
}

/// The routes that stand for a real kernel, and so have its effects.
bool infer_directly(const Op& op, Stack& stack) {
  if (const auto rule = find_rule(op, stack)) {
    apply_rule(op, *rule, stack);
    return true;
  }
  if (is_view(op)) {
    // Views never touch data, so the CPU's kernel serves every device.
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
    return true;
  }
  if (op.hasTag(at::Tag::data_dependent_output)) throw NeedsData("reads a tensor's values");
  const bool meta = op.hasKernelForDispatchKey(DispatchKey::Meta);
  if (meta && try_meta_kernel(op, stack)) return true;
  if (has_dynamic_shape(op)) {
    throw NeedsData("gives a result whose shape depends on a tensor's values");
  }
  if (is_in_place(op) || op.schema().returns().empty()) {
    // add_ with a Scalar, for one, leaves its checks to the op that it calls.
    if (!is_aten(op) || !op.hasTag(at::Tag::pointwise) || !run_composite_kernel(op, stack)) {
      return_written(op, stack);
    }
    return true;
  }
  return infer_from_functional(op, stack, /*by_rule=*/true);
}

bool has_lazy_argument(const Stack& stack) {
  bool lazy = false;
  for_each_tensor(stack, [&](const at::Tensor& tensor) { lazy |= is_lazy(tensor); });
  return lazy;
}

}  // namespace

bool decomposes(const Op& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         (is_aten(op) || !op.hasKernelForDispatchKey(DispatchKey::Autograd));
}

void infer(const Op& op, Stack& stack, Effects& effects) {
  if (!op.schema().returns().empty() && !returns_tensors(op)) {
    if (!has_lazy_argument(stack)) {  // Such as item() of a wrapped number.
      const RealOps real;
      return op.callBoxed(stack);
    }
    if (facts_of(op).has(Fact::kChoosesKernel)) {
      stack = {false};
      return;
    }
    if (op.hasTag(at::Tag::data_dependent_output) || !run_composite_kernel(op, stack)) {
      throw NeedsData("reads a tensor's values");
    }
    return;
  }
  const Stack arguments = stack;
  if (!infer_directly(op, stack)) {
    // A composite kernel's effects are those of the ops that it calls.
    if (is_aten(op) && run_composite_kernel(op, stack)) return;
    if (!is_aten(op) ||
        !(infer_pointwise(op, stack) || infer_from_functional(op, stack, /*by_rule=*/false))) {
      probe(op, stack);
    }
  }
  note_effects(op, arguments, effects);
}

bool infer_from_above(const Op& op, Stack& stack, Effects& effects) {
  const c10::OperatorName& name = op.operator_name();
  if ((facts_of(op).is("empty") && name.overload_name == "memory_format") ||
      (facts_of(op).is("empty_strided") && name.overload_name.empty())) {
    make_empty(op, stack);
    return true;
  }
  bool any_tensor = false;
  bool all_strided = true;
  for_each_tensor(stack, [&](const at::Tensor& tensor) {
    any_tensor = true;
    all_strided &= has_lazy_form(tensor);
  });
  if (all_strided && !decomposes(op)) {
    if (any_tensor) return false;
    infer(op, stack, effects);
    return true;
  }
  const auto rule = find_rule(op, stack);
  if (all_strided && !rule && is_aten(op) && count_outs(op) == 0) return false;

  const Stack arguments = stack;
  const auto decompose = [&](Stack& copy) {
    op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, copy);
  };
  if (all_strided && rule) {
    apply_rule(op, *rule, stack);
  } else if (all_strided && attempt(stack, decompose)) {
    return true;
  } else if (all_strided && is_aten(op)) {
    // Some composites resize their out= tensor without the dispatcher, which takes its data.
    if (!infer_from_functional(op, stack, /*by_rule=*/false)) throw NeedsData("reads values");
  } else {
    probe(op, stack);
  }
  note_effects(op, arguments, effects);
  return true;
}

}  // namespace blockgraph::detail
