#pragma once

#include <cstdint>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// How much blockgraph logs. Each level includes those before it.
enum class LogLevel : uint8_t { kOff, kWarnings, kPhases, kBlocks, kOps };

/// Sets what goes to the spdlog logger "blockgraph", which writes to standard error unless the
/// program registered one of that name first. The default is `kWarnings`, or what the variable
/// BLOCKGRAPH_LOG says: off, warnings, phases, blocks or ops.
BLOCKGRAPH_API void set_log_level(LogLevel level);

}  // namespace blockgraph
