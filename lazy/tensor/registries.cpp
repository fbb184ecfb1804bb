#include "blockgraph/lazy/tensor/registries.h"

#include <c10/util/Type.h>

#include "blockgraph/scope/placement/call_stack.h"
#include "blockgraph/scope/platform/classes.h"

namespace blockgraph::detail {
namespace {

using torch::nn::Module;

// An explicit instantiation may name private members, and so hands them to these friends.
template <auto kParameters, auto kBuffers, auto kChildren>
struct Registries {
  friend TensorDict& parameter_registry(Module& module) { return module.*kParameters; }
  friend TensorDict& buffer_registry(Module& module) { return module.*kBuffers; }
  friend ModuleDict& child_registry(Module& module) { return module.*kChildren; }
};
TensorDict& parameter_registry(Module& module);
TensorDict& buffer_registry(Module& module);
ModuleDict& child_registry(Module& module);
template struct Registries<&Module::parameters_, &Module::buffers_, &Module::children_>;

void add_class(const std::type_info& type, std::vector<std::string>& classes) {
  std::string name = plain_name(c10::demangle(type.name()));
  if (!classes.empty() && (name == "torch::nn::Module" || name == "torch::nn::Cloneable")) return;
  if (!name.starts_with("std::")) classes.push_back(std::move(name));
  for (const std::type_info* base : bases_of(type)) add_class(*base, classes);
}

}  // namespace

TensorDict& parameters_of(Module& module) { return parameter_registry(module); }
TensorDict& buffers_of(Module& module) { return buffer_registry(module); }
ModuleDict& children_of(Module& module) { return child_registry(module); }

std::vector<std::string> classes_of(const Module& module) {
  std::vector<std::string> classes;
  add_class(typeid(module), classes);
  return classes;
}

}  // namespace blockgraph::detail
