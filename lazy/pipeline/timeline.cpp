#include "blockgraph/lazy/pipeline/timeline.h"

#include <algorithm>

namespace blockgraph {

double Timeline::duration() const {
  return events.empty() ? 0 : std::ranges::max(events, {}, &Event::end).end;
}

double Timeline::bubble() const {
  double busy = 0;
  for (const Event& event : events) {
    if (event.kind != Kind::kRecompute && event.kind != Kind::kTransfer)
      busy += event.end - event.start;
  }
  return busy == 0 ? 0 : std::max(0.0, 1 - busy / (duration() * workers));
}

}  // namespace blockgraph
