#pragma once

#include "blockgraph/lazy/trace/members.h"

namespace blockgraph::detail {

/// What a replay does to the model's members once its graph has run.
struct Assignments {
  /// A position among the graph's outputs; nullopt for an undefined tensor.
  using Output = std::optional<size_t>;
  struct Member {
    at::Tensor* slot = nullptr;
    int owner = 0;
    Output output;
    /// Whether no Tensor lives in the slot yet.
    bool construct = false;
  };

  struct List {
    std::vector<at::Tensor>* slot = nullptr;
    int owner = 0;
    std::vector<Output> items;
  };

  std::vector<Member> tensors;
  std::vector<List> lists;
  std::vector<Members::PlainWrite> plain;

  bool empty() const { return tensors.empty() && lists.empty() && plain.empty(); }

  void apply(std::span<const at::Tensor> outputs) const {
    const auto get = [&](Output output) { return output ? outputs[*output] : at::Tensor(); };
    for (const auto& [slot, owner, output, construct] : tensors) {
      if (construct) std::construct_at(slot);
      *slot = get(output);
    }
    for (const auto& [slot, owner, items] : lists) {
      slot->clear();
      for (const Output item : items) slot->push_back(get(item));
    }
    for (const Members::PlainWrite& write : plain) *write.slot = write.after;
  }
};

}  // namespace blockgraph::detail
