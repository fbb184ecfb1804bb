#include "blockgraph/lazy/trace/infer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>

#include <algorithm>

#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/trace/effects.h"
#include "blockgraph/lazy/trace/lazy_storage.h"
#include "blockgraph/lazy/trace/probe.h"
#include "blockgraph/lazy/trace/rules.h"
#include "blockgraph/lazy/trace/stand_ins.h"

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
  if (op.hasTag(at::Tag::inplace_view)) return !op.operator_name().name.starts_with("aten::resize");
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
  TORCH_CHECK(tensors.size() == results.size(), "the shape rule of ", op.operator_name(), " gave ",
              tensors.size(), " tensors, but the op returns ", results.size());
  stack.assign(tensors.begin(), tensors.end());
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
  if (op.hasTag(at::Tag::pointwise) || op.operator_name().name == "aten::copy_") {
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
  const bool strided = op.operator_name().name == "aten::empty_strided";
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

/// The routes that stand for a real kernel, and so have its effects.
bool infer_directly(const Op& op, Stack& stack) {
  if (const auto rule = find_rule(op)) {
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
  if (meta && attempt(stack, [&](Stack& copy) { run_meta_kernel(op, copy); })) return true;
  if (op.hasTag(at::Tag::dynamic_output_shape)) {
    throw NeedsData("gives a result whose shape depends on a tensor's values");
  }
  if (is_in_place(op) || op.schema().returns().empty()) {
    return_written(op, stack);
    return true;
  }
  return false;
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
    if (op.hasTag(at::Tag::data_dependent_output) || !run_composite_kernel(op, stack)) {
      throw NeedsData("reads a tensor's values");
    }
    return;
  }
  const Stack arguments = stack;
  if (!infer_directly(op, stack)) {
    // A composite kernel's effects are those of the ops that it calls.
    if (is_aten(op) && run_composite_kernel(op, stack)) return;
    probe(op, stack);
  }
  note_effects(op, arguments, effects);
}

bool infer_from_above(const Op& op, Stack& stack, Effects& effects) {
  const c10::OperatorName& name = op.operator_name();
  if ((name.name == "aten::empty" && name.overload_name == "memory_format") ||
      (name.name == "aten::empty_strided" && name.overload_name.empty())) {
    make_empty(op, stack);
    return true;
  }
  bool any_tensor = false;
  bool all_strided = true;
  for_each_tensor(stack, [&](const at::Tensor& tensor) {
    any_tensor = true;
    all_strided &= tensor.layout() == at::kStrided;
  });
  if (all_strided && !decomposes(op)) {
    if (any_tensor) return false;
    infer(op, stack, effects);
    return true;
  }
  const auto rule = find_rule(op);
  if (all_strided && !rule && is_aten(op)) return false;

  const Stack arguments = stack;
  const auto decompose = [&](Stack& copy) {
    op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, copy);
  };
  if (all_strided && rule) {
    apply_rule(op, *rule, stack);
  } else if (all_strided && attempt(stack, decompose)) {
    return true;
  } else {
    probe(op, stack);
  }
  note_effects(op, arguments, effects);
  return true;
}

}  // namespace blockgraph::detail
