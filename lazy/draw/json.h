#pragma once

#include <nlohmann/json.hpp>

namespace blockgraph::detail {

/// A name that is not UTF-8 gets replacement characters.
inline std::string json_text(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// A slice in Chrome's trace format. Whole nanoseconds keep one that is nested from sticking out.
inline nlohmann::json trace_slice(std::string_view name, std::string_view category, int track,
                                  double start, double end, nlohmann::json arguments) {
  const double begin = std::round(start * 1e9);
  return {{"ph", "X"},
          {"name", name},
          {"cat", category},
          {"pid", 1},
          {"tid", track + 1},
          {"ts", begin / 1e3},
          {"dur", (std::round(end * 1e9) - begin) / 1e3},
          {"args", std::move(arguments)}};
}

inline nlohmann::json trace_track(int track, std::string_view name) {
  return {{"ph", "M"},
          {"name", "thread_name"},
          {"pid", 1},
          {"tid", track + 1},
          {"args", {{"name", name}}}};
}

}  // namespace blockgraph::detail
