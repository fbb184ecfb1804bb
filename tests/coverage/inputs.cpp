#include "coverage/cases.h"

namespace coverage {

Input real(const std::vector<int64_t>& sizes) {
  return [=] { return torch::randn(sizes); };
}
Input unit(const std::vector<int64_t>& sizes) {
  return [=] { return torch::rand(sizes) * 0.8 + 0.1; };
}
Input ids(int64_t limit, const std::vector<int64_t>& sizes) {
  return [=] { return torch::randint(limit, sizes, torch::kLong); };
}
Input mask(const std::vector<int64_t>& sizes) {
  return [=] { return torch::rand(sizes) > 0.7; };
}
Input longs(const std::vector<int64_t>& values) {
  return [=] { return torch::tensor(values); };
}

}  // namespace coverage
