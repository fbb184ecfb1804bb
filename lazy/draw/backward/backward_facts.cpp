#include "blockgraph/lazy/draw/backward/backward_facts.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <map>

#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/run/custom_function.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

namespace generated = torch::autograd::generated;
using torch::autograd::AutogradContext;
using torch::autograd::SavedVariable;

// An explicit instantiation may name private members, and so hands them to these friends.
template <auto kVersion, auto kAbsent, auto kSaved, auto kFreed>
struct SavedStateAccess {
  friend uint32_t version_when_saved(const SavedVariable& saved) { return saved.*kVersion; }
  friend bool was_never_saved(const SavedVariable& saved) { return saved.*kAbsent; }
  friend const std::vector<SavedVariable>& saved_in(const AutogradContext& context) {
    return context.*kSaved;
  }
  friend bool has_freed(const AutogradContext& context) { return context.*kFreed; }
};
uint32_t version_when_saved(const SavedVariable& saved);
bool was_never_saved(const SavedVariable& saved);
const std::vector<SavedVariable>& saved_in(const AutogradContext& context);
bool has_freed(const AutogradContext& context);
template struct SavedStateAccess<
    &SavedVariable::saved_version_, &SavedVariable::was_default_constructed_,
    &AutogradContext::saved_variables_, &AutogradContext::has_freed_buffers_>;

template <class T>
std::string attribute_text(const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::same_as<T, std::string>) {
    return fmt::to_string(value);
  } else if constexpr (std::same_as<T, at::ScalarType>) {
    return std::string(dtype_name(value));
  } else if constexpr (std::same_as<T, at::TensorOptions>) {
    return fmt::format("{} @{}", dtype_name(value.dtype().toScalarType()), value.device().str());
  } else if constexpr (std::same_as<T, at::TensorGeometry>) {
    return attribute_text(value.sym_sizes()) + " with strides " +
           attribute_text(value.sym_strides());
  } else if constexpr (std::same_as<T, generated::TypeAndSize>) {
    return attribute_text(value.sym_sizes) + ' ' + attribute_text(value.options);
  } else if constexpr (requires { value.list; }) {
    return attribute_text(value.list);
  } else if constexpr (requires { value.has_value(); }) {
    return value.has_value() ? attribute_text(*value) : "none";
  } else if constexpr (std::ranges::range<T>) {
    std::vector<std::string> items;
    for (const auto& item : value) items.push_back(attribute_text(item));
    return fmt::format("[{}]", fmt::join(items, ", "));
  } else if constexpr (requires(std::ostream& stream) { stream << value; }) {
    return c10::str(value);
  } else {
    return "?";  // A type that a later libtorch has added.
  }
}

void add_field(BackwardFacts& facts, std::string name, const SavedVariable& saved) {
  using enum SavedFact::State;
  if (was_never_saved(saved)) return;
  SavedFact& fact = facts.saved.emplace_back(std::move(name), kPacked);
  if (saved.has_hooks()) return;
  fact.tensor = *saved.get_raw_data();
  if (!fact.tensor.defined()) {
    fact.state = kFreed;
  } else {
    fact.state = fact.tensor._version() == version_when_saved(saved) ? kHeld : kChanged;
  }
}

void add_field(BackwardFacts& facts, const std::string& name,
               const std::vector<SavedVariable>& list) {
  for (size_t i = 0; i < list.size(); ++i)
    add_field(facts, fmt::format("{}[{}]", name, i), list[i]);
}

/// Reads the field at `address`. libtorch ends the names of saved tensors, and of the bookkeeping
/// for lists of them, in an underscore.
template <class T>
void read_field(BackwardFacts& facts, std::string_view name, const void* address) {
  const T& value = *static_cast<const T*>(address);
  if constexpr (requires { add_field(facts, "", value); }) {
    add_field(facts, std::string(name.substr(0, name.size() - name.ends_with('_'))), value);
  } else if (!name.ends_with('_')) {
    facts.attributes.emplace_back(name, attribute_text(value));
  } else if constexpr (std::same_as<T, bool>) {
    if (value && name.ends_with("_released_"))
      facts.saved.emplace_back(std::string(name.substr(0, name.rfind("_released_"))),
                               SavedFact::State::kFreed);
  }
}

struct GeneratedField {
  const char* node;
  const char* name;
  size_t offset;
  void (*read)(BackwardFacts&, std::string_view, const void*);
};

// Offsets, since a pointer to each member would take thousands of instantiations. GCC and Clang
// give them for any class without virtual bases.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
#define BLOCKGRAPH_FIELD(node, name) \
  {#node, #name, offsetof(generated::node, name), read_field<decltype(generated::node::name)>},
constexpr GeneratedField kGeneratedFields[] = {
#include "blockgraph/backward_fields.inc"
};
#undef BLOCKGRAPH_FIELD
#pragma GCC diagnostic pop

const void* member_at(const torch::autograd::Node& node, size_t offset) {
  const void* whole_object = dynamic_cast<const void*>(&node);
  return static_cast<const char*>(whole_object) + offset;
}

void read_generated(BackwardFacts& facts, const torch::autograd::Node& node,
                    std::string_view class_name) {
  static const auto fields = [] {
    std::multimap<std::string_view, const GeneratedField*> by_node;
    for (const GeneratedField& field : kGeneratedFields) by_node.emplace(field.node, &field);
    return by_node;
  }();
  for (auto [entry, end] = fields.equal_range(class_name); entry != end; ++entry)
    entry->second->read(facts, entry->second->name, member_at(node, entry->second->offset));
}

void read_saved_data(BackwardFacts& facts, const std::string& name, const c10::IValue& value) {
  if (value.isTensor()) {
    if (value.toTensor().defined())
      facts.saved.emplace_back(name, SavedFact::State::kHeld, value.toTensor());
  } else if (value.isList() || value.isTuple()) {
    const std::vector<c10::IValue> items =
        value.isList() ? value.toListRef().vec() : value.toTupleRef().elements().vec();
    if (std::ranges::all_of(items, &c10::IValue::isScalar))
      return void(facts.attributes.emplace_back(name, c10::str(value)));
    for (size_t i = 0; i < items.size(); ++i)
      read_saved_data(facts, fmt::format("{}[{}]", name, i), items[i]);
  } else if (value.isGenericDict()) {
    for (size_t i = 0; const auto& item : value.toGenericDict()) {
      const std::string key = item.key().isTensor() ? std::to_string(i) : c10::str(item.key());
      read_saved_data(facts, fmt::format("{}[{}]", name, key), item.value());
      ++i;
    }
  } else {
    facts.attributes.emplace_back(name, c10::str(value));
  }
}

void read_custom(BackwardFacts& facts, const torch::autograd::Node& node) {
  const AutogradContext& context = context_of(node);
  facts.custom = true;
  facts.name = function_class(node);
  add_field(facts, "saved", saved_in(context));
  if (has_freed(context)) facts.saved.emplace_back("saved", SavedFact::State::kFreed);
  if (is_replayed_function(node)) return;  // Its saved_data is the library's own.
  const std::map<std::string, c10::IValue> sorted(context.saved_data.begin(),
                                                  context.saved_data.end());
  for (const auto& [name, value] : sorted) read_saved_data(facts, name, value);
}

}  // namespace

BackwardFacts facts_of(const torch::autograd::Node& node) {
  // By the class and not by name(), which any subclass may override.
  const std::string type = c10::demangle(typeid(node).name());
  constexpr std::string_view kOwn = "torch::autograd::";
  constexpr std::string_view kGenerated = "torch::autograd::generated::";
  BackwardFacts facts{.name = node.name()};
  if (facts.name.starts_with(kOwn)) facts.name.erase(0, kOwn.size());
  if (type.starts_with(kGenerated)) {
    read_generated(facts, node, std::string_view(type).substr(kGenerated.size()));
  } else if (type.starts_with("torch::autograd::CppNode<")) {
    read_custom(facts, node);
  } else if (const auto* slices = dynamic_cast<const torch::autograd::CopySlices*>(&node)) {
    if (!slices->fn) return facts;
    BackwardFacts inner = facts_of(*slices->fn);
    inner.inner = std::exchange(inner.name, facts.name);
    return inner;
  } else if (const auto* copy = dynamic_cast<const torch::autograd::CopyBackwards*>(&node)) {
    facts.attributes.emplace_back("src_options", attribute_text(copy->src_options));
  } else if (const auto* error = dynamic_cast<const torch::autograd::Error*>(&node)) {
    facts.attributes.emplace_back("msg", error->msg);
  } else {
    facts.covered = false;
  }
  return facts;
}

std::string tensor_text(const at::Tensor& tensor) {
  if (tensor.is_nested()) return fmt::format("{} nested", dtype_name(tensor.scalar_type()));
  return type_text(TensorType::of(tensor)) +
         (tensor.layout() == at::kStrided ? "" : c10::str(' ', tensor.layout()));
}

}  // namespace blockgraph::detail
