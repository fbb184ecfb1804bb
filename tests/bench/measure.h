#pragma once

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iostream>
#include <vector>

namespace bench {

using Action = std::function<void()>;

inline double milliseconds(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

/// The median times, after a round of warming up.
inline std::vector<double> medians(const std::vector<Action>& actions, int rounds) {
  std::vector<std::vector<double>> times(actions.size());
  for (int round = -1; round < rounds; ++round) {
    for (size_t turn = 0; turn < actions.size(); ++turn) {
      // The order changes, since malloc gives memory back and faults it in again on alternate runs.
      const size_t i = (turn + round + 1) % actions.size();
      const double time = milliseconds(actions[i]);
      if (round >= 0) times[i].push_back(time);
    }
  }
  std::vector<double> result;
  for (std::vector<double>& each : times) {
    std::ranges::sort(each);
    result.push_back(each[each.size() / 2]);
  }
  return result;
}

inline double resident_megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024 / 1e6;
}

/// How far the resident memory peaks above what it is now.
inline double peak_megabytes(const Action& action) {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
  const double before = resident_megabytes("VmRSS:");
  action();
  return resident_megabytes("VmHWM:") - before;
}

inline void report(const std::string& what, double figure, const std::string& unit) {
  std::cout << std::left << std::setw(60) << what << std::right << std::fixed
            << std::setprecision(2) << std::setw(9) << figure << ' ' << unit << '\n'
            << std::flush;
}

}  // namespace bench
