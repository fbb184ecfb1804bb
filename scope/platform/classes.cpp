#include "blockgraph/scope/platform/classes.h"

#include <cxxabi.h>

#include <bit>
#include <istream>
#include <stdexcept>

#include "blockgraph/scope/platform/system.h"

namespace blockgraph::detail {

Object object_at(Word address) {
  static const Word single = first_word(&typeid(std::runtime_error));
  static const Word several = first_word(&typeid(std::iostream));
  Word vtable = 0;
  std::array<Word, 2> prefix{};  // A vtable follows the offset to the object's start, and its type.
  Word kind = 0;
  const bool found = try_read(address, {&vtable, 1}) && try_read(vtable - sizeof(prefix), prefix) &&
                     try_read(prefix[1], {&kind, 1});
  if (!found || (kind != single && kind != several)) return {};
  return {std::bit_cast<const std::type_info*>(prefix[1]),
          std::bit_cast<void*>(address + prefix[0])};
}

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
void* cast_to(const std::type_info& base, Object object) {
  const bool derives = object.type != nullptr && base.__do_catch(object.type, &object.start, 1);
  return derives ? object.start : nullptr;
}

#else

std::vector<const std::type_info*> bases_of(const std::type_info& /*type*/) { return {}; }
void* cast_to(const std::type_info& /*base*/, Object /*object*/) { return nullptr; }

#endif

}  // namespace blockgraph::detail
