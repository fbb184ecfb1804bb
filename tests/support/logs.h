#pragma once

#include <c10/util/ScopeExit.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <sstream>

#include "support/checks.h"

namespace support {

/// What blockgraph logs at its present level while `action` runs.
inline std::string logged_by(const std::function<void()>& action) {
  if (!spdlog::get("blockgraph")) bg::set_log_level(bg::LogLevel::kWarnings);
  std::ostringstream text;
  auto& sinks = spdlog::get("blockgraph")->sinks();
  const auto restore = c10::make_scope_exit(
      [&, usual = std::exchange(sinks, {std::make_shared<spdlog::sinks::ostream_sink_mt>(text)})] {
        sinks = usual;
      });
  action();
  return text.str();
}

}  // namespace support
