#pragma once

// The C++ side of a benchmark that a Python program runs in turns with its peers. It prints some
// facts as names and figures on one line. Then it answers each line "ACTION THREADS MILLISECONDS"
// with the action's median time in milliseconds, over that long.

#include <torch/torch.h>

#include <map>

#include "measure.h"

namespace bench {

using Actions = std::map<std::string, Action>;

inline void print(const std::string& name, double figure) {
  std::cout << name << ' ' << figure << ' ';
}

inline void answer(const Actions& actions) {
  std::cout << '\n' << std::flush;
  std::string name;
  int threads = 1;
  double span = 0;
  while (std::cin >> name >> threads >> span) {
    torch::set_num_threads(threads);
    const Action& action = actions.at(name);
    action();
    std::vector<double> times;
    while (span > 0) span -= times.emplace_back(milliseconds(action));
    std::ranges::sort(times);
    std::cout << (times.empty() ? 0 : times[times.size() / 2]) << '\n' << std::flush;
  }
}

}  // namespace bench
