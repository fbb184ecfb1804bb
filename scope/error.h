#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <utility>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// The exception that blockgraph throws. Its message names the operation, the block and line where
/// there is one, and a remedy. It never holds a tensor's contents.
class BLOCKGRAPH_API Error : public c10::Error {
 public:
  explicit Error(std::string message) : c10::Error(std::move(message), nullptr) {}
};

}  // namespace blockgraph
