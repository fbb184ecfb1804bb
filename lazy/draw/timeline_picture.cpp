// A pipeline's timeline as a picture and as a Chrome trace.

#include <algorithm>
#include <cmath>

#include "blockgraph/lazy/draw/draw.h"
#include "blockgraph/lazy/draw/json.h"
#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/lazy/draw/surface.h"
#include "blockgraph/lazy/pipeline/sending_times.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

struct EventLook {
  std::string_view name, fill, line, ink;
};
/// By kind. Forward is light and backward dark, so that they differ without their hue too.
constexpr std::array<EventLook, 5> kEventLooks{
    {{"forward", kBlue.box, kBlue.line, kInk},
     {"backward", kBlue.line, "#FFFFFF", "#FFFFFF"},
     {"recompute", Surface::kHatched, kOrange.line, kInk},
     {"transfer", kVermilion.line, kVermilion.line, kInk},
     {"weight gradients", kGreen.box, kGreen.line, kInk}}};

const EventLook& look_of(const Timeline::Event& event) {
  return kEventLooks.at(static_cast<size_t>(event.kind));
}

std::string event_text(const Timeline::Event& event) {
  const std::string text = fmt::format("{} {}", look_of(event).name, event.micro_batch);
  return event.kind == Timeline::Kind::kTransfer ? fmt::format("{} from stage {}", text, event.from)
                                                 : text;
}

std::string headline(const Timeline& timeline) {
  return fmt::format("{}{}: bubble {:.1f}%", timeline.measured ? "Measured" : "Planned",
                     timeline.in_seconds ? ", " + duration_text(timeline.duration()) : "",
                     100 * timeline.bubble());
}

/// Returns the number of stages.
int check_timeline(const Timeline& timeline) {
  if (timeline.events.empty() || timeline.workers < 1)
    fail("draw: the timeline has no events, or no workers.");
  int stages = 0;
  for (const Timeline::Event& e : timeline.events) {
    const bool in_time = 0 <= e.start && e.start <= e.end && std::isfinite(e.end);
    if (!in_time || std::min(e.stage, e.from) < 0 ||
        std::max(e.stage, e.from) >= BlockConfig::kMaxStages) {
      fail("draw: the timeline's {} on stage {} cannot run from {} to {}.", event_text(e), e.stage,
           e.start, e.end);
    }
    stages = std::max({stages, e.stage + 1, e.from + 1});
  }
  return stages;
}

std::string row_title(const Timeline& timeline, int stage, int stages) {
  if (timeline.workers >= stages) return fmt::format("stage {}", stage);
  return fmt::format("stage {}, worker {}", stage, stage % timeline.workers);
}

std::string timeline_trace(const Timeline& timeline, int stages) {
  nlohmann::json events = nlohmann::json::array({{{"ph", "M"},
                                                  {"name", "process_name"},
                                                  {"pid", 1},
                                                  {"args", {{"name", headline(timeline)}}}}});
  for (int stage = 0; stage < stages; ++stage)
    events.push_back(trace_track(stage, row_title(timeline, stage, stages)));
  for (const Timeline::Event& event : timeline.events) {
    events.push_back(trace_slice(event_text(event), look_of(event).name, event.stage, event.start,
                                 event.end, {{"micro_batch", event.micro_batch}}));
  }
  return json_text(
      {{"otherData", {{"bubble", timeline.bubble()}}}, {"traceEvents", std::move(events)}});
}

class TimelinePicture {
 public:
  TimelinePicture(const Timeline& timeline, int stages)
      : timeline_(timeline),
        stages_(stages),
        duration_(std::max(timeline.duration(), 1e-9)),
        left_(timeline.workers >= stages ? 76 : 140) {
    // Wide enough for the average bar to hold its number.
    const auto forwards =
        std::ranges::count(timeline.events, Timeline::Kind::kForward, &Timeline::Event::kind);
    width_ = std::clamp(64 * (static_cast<double>(forwards) / timeline.workers + stages), 800.0,
                        12000.0);
  }

  std::string write(std::string_view format) {
    const double bottom = row(stages_);
    surface_ = (format == "svg" ? Surface::svg : Surface::png)(left_ + width_ + 30, bottom + 24);
    surface_->text(12, 24, kStart, kInk, headline(timeline_), /*heading=*/true);
    write_legend();
    for (int stage = 0; stage < stages_; ++stage) {
      add_text(left_ - 8, row(stage) + 18, kEnd, kInk, row_title(timeline_, stage, stages_));
      add_bar(left_, row(stage), width_, kBar, {"", kGrey.box, "none"}, "idle");
    }
    write_axis(bottom);
    for (int kind = 0; kind < std::ssize(kEventLooks); ++kind) {
      for (const Timeline::Event& event : timeline_.events) {
        if (static_cast<int>(event.kind) == kind) write_event(event);
      }
    }
    return surface_->finish();
  }

 private:
  using enum Surface::Anchor;
  static constexpr double kTop = 66, kBar = 28, kPitch = 42;

  static double row(int stage) { return kTop + stage * kPitch; }
  double column(double time) const { return left_ + width_ * time / duration_; }
  std::string time_text(double time) const {
    if (time == 0) return "0";
    return timeline_.in_seconds ? duration_text(time) : fmt::format("{:.3g}%", 100 * time);
  }

  void add_text(double x, double y, Surface::Anchor anchor, std::string_view ink,
                std::string_view text) {
    surface_->text(x, y, anchor, ink, text, /*heading=*/false);
  }

  void add_bar(double x, double y, double width, double height, const EventLook& look,
               std::string_view tip) {
    surface_->box(x, y, width, height, look.fill, look.line, tip);
  }

  void write_legend() {
    double x = 12;
    const auto add = [&](const EventLook& look) {
      add_bar(x, 38, 18, 13, look, look.name);
      add_text(x + 23, 49, kStart, kInk, look.name);
      x += 44 + 6 * static_cast<double>(look.name.size());
    };
    const bool is_split = std::ranges::count(timeline_.events, Timeline::Kind::kWeightBackward,
                                             &Timeline::Event::kind) > 0;
    std::ranges::for_each(std::span(kEventLooks).first(kEventLooks.size() - (is_split ? 0 : 1)),
                          add);
    add({"idle", kGrey.box, "none"});
    add_text(x, 49, kStart, kFaintInk, "Numbers are micro-batches.");
  }

  void write_axis(double bottom) {
    const double rough = duration_ * 100 / width_;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : 2);
    for (int tick = 0; tick * step <= duration_ * 1.001; ++tick) {
      const double x = column(tick * step);
      surface_->line(x, bottom - 10, x, bottom - 4, kFaintInk);
      add_text(x, bottom + 10, kMiddle, kFaintInk, time_text(tick * step));
    }
  }

  void write_event(const Timeline::Event& event) {
    const EventLook& look = look_of(event);
    const double x = column(event.start);
    const double width = column(event.end) - x;
    const double y = row(event.stage);
    const std::string tip =
        fmt::format("{}: {}", event_text(event), time_text(event.end - event.start));
    if (event.kind == Timeline::Kind::kRecompute)
      return add_bar(x, y + kBar - 8, width, 8, look, tip);
    if (event.kind == Timeline::Kind::kTransfer) {
      // The arrow runs from the edge of the sender's bar to that of the receiver's.
      const bool down = event.from < event.stage;
      surface_->line(column(sent_.of(event)), row(event.from) + (down ? kBar : 0),
                     column(event.end), y + (down ? 0 : kBar), look.line);
      const double shown = std::max(width, 1.0);
      return add_bar(x + width - shown, y, shown, kBar, look, tip);
    }
    add_bar(x, y, width, kBar, look, tip);
    const std::string number = std::to_string(event.micro_batch);
    if (width >= 7.0 * static_cast<double>(number.size()) + 2)
      add_text(x + width / 2, y + 16, kMiddle, look.ink, number);
  }

  const Timeline& timeline_;
  SendingTimes sent_{timeline_};
  int stages_;
  double duration_, left_, width_ = 0;
  std::unique_ptr<Surface> surface_;
};

}  // namespace
}  // namespace detail

void draw(const Timeline& timeline, const std::filesystem::path& file) {
  const std::string format = detail::format_of("draw", file, ".svg, .png or .json");
  if (format != "svg" && format != "png" && format != "json")
    detail::fail("draw: a timeline is written as .svg, .png or .json, not as .{}.", format);
  const int stages = detail::check_timeline(timeline);
  detail::write_file("draw", file,
                     format != "json" ? detail::TimelinePicture(timeline, stages).write(format)
                                      : detail::timeline_trace(timeline, stages));
}

}  // namespace blockgraph
