#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>

#include "blockgraph/scope/log.h"

namespace blockgraph::detail {

bool logs(LogLevel level);
void write_log(LogLevel level, const std::string& message);

template <class... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (logs(level)) write_log(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace blockgraph::detail
