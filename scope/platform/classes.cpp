#include "blockgraph/scope/platform/classes.h"

#include <cxxabi.h>

#include <span>

#include "blockgraph/scope/platform/system.h"

namespace blockgraph::detail {

#if BLOCKGRAPH_GNU_LINUX

std::vector<const std::type_info*> bases_of(const std::type_info& type) {
  if (const auto* single = dynamic_cast<const abi::__si_class_type_info*>(&type))
    return {single->__base_type};
  std::vector<const std::type_info*> bases;
  if (const auto* several = dynamic_cast<const abi::__vmi_class_type_info*>(&type)) {
    for (const auto& base : std::span(&several->__base_info[0], several->__base_count))
      bases.push_back(base.__base_type);
  }
  return bases;
}

// This is the cast that a catch clause makes, which needs no static type.
void* cast_to(const std::type_info& base, const std::type_info& type, void* object) {
  return base.__do_catch(&type, &object, 1) ? object : nullptr;
}

#else

std::vector<const std::type_info*> bases_of(const std::type_info& /*type*/) { return {}; }
void* cast_to(const std::type_info& /*base*/, const std::type_info& /*type*/, void* /*object*/) {
  return nullptr;
}

#endif

}  // namespace blockgraph::detail
