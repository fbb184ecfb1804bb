#pragma once

#include "support/checks.h"

// The table that harness.cpp runs. A case is one expression over the inputs x, y, z and w.
namespace coverage {

namespace F = nn::functional;
using Tensors = std::vector<Tensor>;

/// Draws an input. The harness converts those of floating point to the dtype under test.
using Input = std::function<Tensor()>;
using Inputs = std::vector<Input>;

Input real(const std::vector<int64_t>& sizes);
/// Between 0.1 and 0.9.
Input unit(const std::vector<int64_t>& sizes);
/// Integers from 0 up to `limit`.
Input ids(int64_t limit, const std::vector<int64_t>& sizes);
Input mask(const std::vector<int64_t>& sizes);
Input longs(const std::vector<int64_t>& values);

template <class... Each>
Inputs in(const Each&... each) {
  return {each...};
}

using Ref = const Tensor&;

struct Case {
  const char* name;
  Inputs inputs;
  /// Null for a function.
  std::shared_ptr<nn::Module> (*make)();
  Tensors (*call)(nn::Module* module, Ref x, Ref y, Ref z, Ref w);
};

inline Tensors flat(const Tensor& tensor) { return {tensor}; }
inline Tensors flat(const Tensors& tensors) { return tensors; }
template <class... Parts>
Tensors flat(const std::tuple<Parts...>& parts) {
  Tensors all;
  const auto add = [&](const Tensors& some) { all.insert(all.end(), some.begin(), some.end()); };
  std::apply([&](const auto&... each) { (add(flat(each)), ...); }, parts);
  return all;
}

std::vector<Case> module_cases();
std::vector<Case> functional_cases();
std::vector<Case> tensor_cases();

/// The probes that are logged while one lives.
class ProbeLog {
 public:
  ProbeLog();
  ProbeLog(const ProbeLog&) = delete;
  ProbeLog& operator=(const ProbeLog&) = delete;
  ~ProbeLog();
  /// Those since the last call, a line each.
  std::string take();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace coverage

#define CASE_INPUTS \
  [[maybe_unused]] Ref x, [[maybe_unused]] Ref y, [[maybe_unused]] Ref z, [[maybe_unused]] Ref w

#define OP(inputs, ...)                                                                       \
  Case {                                                                                      \
    #__VA_ARGS__, inputs, nullptr, [](nn::Module*, CASE_INPUTS) { return flat(__VA_ARGS__); } \
  }

/// `arguments` are forward's, in parentheses; the rest constructs the module.
#define LAYER(inputs, arguments, ...)                                        \
  Case {                                                                     \
    #__VA_ARGS__ #arguments, inputs,                                         \
        []() -> std::shared_ptr<nn::Module> { return (__VA_ARGS__).ptr(); }, \
        [](nn::Module* module, CASE_INPUTS) {                                \
          using Impl = decltype(__VA_ARGS__)::ContainedType;                 \
          return flat(dynamic_cast<Impl&>(*module).forward arguments);       \
        }                                                                    \
  }
