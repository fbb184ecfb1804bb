#include "blockgraph/lazy/pipeline/timekeeper.h"

#include <algorithm>
#include <sstream>

#include "blockgraph/lazy/pipeline/sending_times.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::vector<Timeline::Event> events_of_all(std::span<const Timeline::Event> own, Ranks& ranks) {
  std::string text;
  for (const Timeline::Event& e : own) {
    text += fmt::format("{} {} {} {} {} {}\n", static_cast<int>(e.kind), e.stage, e.micro_batch,
                        e.start, e.end, e.from);
  }
  int64_t longest = 0;
  for (const std::string& size : ranks.gather(std::to_string(text.size())))
    longest = std::max<int64_t>(longest, std::stoll(size));
  const std::vector<std::string> texts = ranks.gather(text, longest);
  std::istringstream all(
      fmt::to_string(fmt::join(std::span(texts).subspan(ranks.rank_of(0), ranks.workers()), "")));
  all.imbue(std::locale::classic());
  std::vector<Timeline::Event> events;
  Timeline::Event e;
  for (int kind = 0; all >> kind >> e.stage >> e.micro_batch >> e.start >> e.end >> e.from;) {
    e.kind = static_cast<Timeline::Kind>(kind);
    events.push_back(e);
  }
  return events;
}

}  // namespace

void Timekeeper::time(Timeline::Event event, at::Device device, c10::function_ref<void()> work) {
  event.start = clock_.seconds(device);
  work();
  event.end = clock_.seconds(device);
  const std::scoped_lock lock(mutex_);
  events_.push_back(event);
}

Timeline Timekeeper::finish(int workers, Ranks* ranks) {
  Timeline timeline{ranks != nullptr ? events_of_all(events_, *ranks) : std::move(events_), workers,
                    /*measured=*/true, /*in_seconds=*/true};
  const SendingTimes sent(timeline);
  for (Timeline::Event& event : timeline.events) {
    if (event.kind == Timeline::Kind::kTransfer)
      event.start = std::clamp(sent.of(event), event.start, event.end);
  }
  std::ranges::stable_sort(timeline.events, {}, &Timeline::Event::start);
  return timeline;
}

}  // namespace blockgraph::detail
