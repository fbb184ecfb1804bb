#pragma once

#include <typeinfo>
#include <vector>

#include "blockgraph/scope/platform/words.h"

// What the C++ ABI tells about classes at run time.
namespace blockgraph::detail {

/// The direct bases of a class. There are none without libstdc++.
std::vector<const std::type_info*> bases_of(const std::type_info& type);

struct Object {
  const std::type_info* type = nullptr;
  void* start = nullptr;
};
/// The whole polymorphic object that `address` points into. It has no type if there is none, or if
/// memory cannot be read.
Object object_at(Word address);

/// The part of `object` that is a `base`, or null. It is always null without libstdc++.
void* cast_to(const std::type_info& base, Object object);

}  // namespace blockgraph::detail
