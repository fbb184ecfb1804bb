#pragma once

// The files in pytorch/ were written by the scripts there.

#include <fstream>

#include "support/checks.h"

namespace samples {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, Tensor>;

inline fs::path sample(const std::string& name) {
  return fs::path(BLOCKGRAPH_RELEASED) / "../blocks/weights/pytorch" / name;
}

inline std::string bytes_of(const fs::path& file) { return c10::str(std::ifstream(file).rdbuf()); }

/// Returns the model that most of the samples are for.
inline nn::Sequential make() { return nn::Sequential(nn::Linear(2, 3), nn::BatchNorm1d(3)); }

/// Passes if tensor number n holds offset + n, offset + n + 1 and so on.
inline testing::AssertionResult is_numbered(const bg::Part& part, int offset = 0) {
  for (int n = 0; const bg::Block& block : part.tensors()) {
    const Tensor tensor = block.origin().tensor;
    auto same = support::same_bits(
        tensor, torch::arange(tensor.numel(), tensor.dtype()).view_as(tensor) + n++ + offset);
    if (!same) return same << " at " << block.path();
  }
  return testing::AssertionSuccess();
}

/// Passes if `source` gives a real and a deferred model of `make` their numbered values.
inline testing::AssertionResult loads(const fs::path& source, const bg::LoadOptions& options = {},
                                      int offset = 0) {
  for (const auto& net : {bg::wrap(make()), bg::wrap(bg::defer(make))}) {
    bg::load_weights(net, source, options);
    if (auto same = is_numbered(net, offset); !same) return same << " from " << source;
  }
  return testing::AssertionSuccess();
}

/// Returns a model that has copies of `tensors` as its buffers, under these paths.
inline bg::Net<nn::Module> holding(const Tensors& tensors) {
  const auto root = std::make_shared<nn::Module>();
  for (const auto& [key, tensor] : tensors) {
    std::shared_ptr<nn::Module> module = root;
    std::string rest = key;
    for (size_t dot = 0; (dot = rest.find('.')) != std::string::npos; rest.erase(0, dot + 1)) {
      const std::string name = rest.substr(0, dot);
      if (!module->named_children().contains(name))
        module->register_module(name, std::make_shared<nn::Module>());
      module = module->named_children()[name];
    }
    module->register_buffer(rest, tensor.clone());
  }
  return bg::wrap(root);
}

/// Passes if `part` has exactly these paths and values.
inline testing::AssertionResult holds(const bg::Part& part, const Tensors& expected) {
  if (part.tensors().size() != expected.size())
    return testing::AssertionFailure() << "there are " << part.tensors().size() << " tensors";
  for (const bg::Block& block : part.tensors()) {
    auto same = support::same_bits(block.origin().tensor, expected.at(block.path()));
    if (!same) return same << " at " << block.path();
  }
  return testing::AssertionSuccess();
}

/// Returns the message with which loading is refused, or nothing if it succeeds.
inline std::string refusal_of(const bg::Part& part, const fs::path& source,
                              const bg::LoadOptions& options = {}) {
  try {
    bg::load_weights(part, source, options);
  } catch (const bg::Error& error) {
    return error.what();
  }
  return "";
}

inline std::vector<std::string> keys_in(const fs::path& source) {
  return bg::load_weights(holding({}), source, {.allow_unexpected = true}).unexpected;
}

}  // namespace samples
