#pragma once

#include <map>
#include <tuple>

#include "blockgraph/lazy/pipeline/timeline.h"

namespace blockgraph::detail {

/// When the tensors of each transfer were made: by a forward if they go to a later stage, else by a
/// backward.
class SendingTimes {
 public:
  explicit SendingTimes(const Timeline& timeline) {
    for (const Timeline::Event& e : timeline.events)
      ends_[{e.kind, e.stage, e.micro_batch}] = e.end;
  }

  double of(const Timeline::Event& transfer) const {
    using enum Timeline::Kind;
    const auto sender = ends_.find({transfer.from < transfer.stage ? kForward : kBackward,
                                    transfer.from, transfer.micro_batch});
    return sender == ends_.end() ? transfer.start : sender->second;
  }

 private:
  std::map<std::tuple<Timeline::Kind, int, int>, double> ends_;
};

}  // namespace blockgraph::detail
