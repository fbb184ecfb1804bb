#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <array>
#include <cstdlib>
#include <string_view>

#include "blockgraph/scope/logger.h"

namespace blockgraph {
namespace {

// Indexed by LogLevel.
constexpr std::array<std::pair<std::string_view, spdlog::level::level_enum>, 5> kLevels{{
    {"off", spdlog::level::off},
    {"warnings", spdlog::level::warn},
    {"phases", spdlog::level::info},
    {"blocks", spdlog::level::debug},
    {"ops", spdlog::level::trace},
}};

spdlog::level::level_enum spdlog_level(LogLevel level) {
  return kLevels.at(static_cast<size_t>(level)).second;
}

std::shared_ptr<spdlog::logger> make_logger() {
  auto logger = spdlog::get("blockgraph");
  if (logger) return logger;
  logger = spdlog::stderr_color_mt("blockgraph");
  logger->set_level(spdlog::level::warn);
  const char* wanted = std::getenv("BLOCKGRAPH_LOG");
  if (wanted == nullptr || *wanted == '\0') return logger;
  for (const auto& [name, level] : kLevels) {
    if (name != wanted) continue;
    logger->set_level(level);
    return logger;
  }
  logger->warn("BLOCKGRAPH_LOG={} is none of off, warnings, phases, blocks and ops", wanted);
  return logger;
}

spdlog::logger& logger() {
  static const auto instance = make_logger();
  return *instance;
}

}  // namespace

void set_log_level(LogLevel level) { logger().set_level(spdlog_level(level)); }

bool detail::logs(LogLevel level) { return logger().should_log(spdlog_level(level)); }

void detail::write_log(LogLevel level, const std::string& message) {
  logger().log(spdlog_level(level), message);
}

}  // namespace blockgraph
