#pragma once

#include <typeinfo>
#include <vector>

// What the C++ ABI tells about classes at run time.
namespace blockgraph::detail {

/// The direct bases of a class. There are none without libstdc++.
std::vector<const std::type_info*> bases_of(const std::type_info& type);

/// Returns the part that is a `base` of the whole `object` of this `type`, or null. It is always
/// null without libstdc++.
void* cast_to(const std::type_info& base, const std::type_info& type, void* object);

}  // namespace blockgraph::detail
