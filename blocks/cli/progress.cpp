#include "blockgraph/blocks/cli/progress.h"

#include <fmt/format.h>

#include <chrono>
#include <condition_variable>

namespace blockgraph::cli {

Progress::Progress(bool is_quiet) {
  if (is_quiet) return;
  reporter_ = std::jthread([this](const std::stop_token& stop) {
    constexpr std::chrono::seconds kPause(2);
    std::condition_variable_any never;
    std::unique_lock lock(mutex_);
    for (auto waited = kPause;; waited += kPause) {
      if (never.wait_for(lock, stop, kPause, [&] { return stop.stop_requested(); })) return;
      fmt::print(stderr, "blockgraph: {} ({} s)\n", activity_, waited.count());
    }
  });
}

void Progress::set(std::string activity) {
  const std::scoped_lock lock(mutex_);
  activity_ = std::move(activity);
}

}  // namespace blockgraph::cli
