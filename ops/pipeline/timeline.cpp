#include "pipeline/timeline.h"

#include <map>

#include "core/streams.h"

namespace crosslane::pipeline {

Timeline::Moment Timeline::Moment::on(const Lane& lane) {
  std::shared_ptr<c10::Event> event;
  if (has_streams(lane.device())) {
    constexpr c10::EventFlag kTiming{1};  // Older torch knows it only by a name now deprecated.
    event = std::make_shared<c10::Event>(lane.device().type(), kTiming);
    event->record(lane.stream());
  }
  return {Clock::now(), std::move(event)};
}

void Timeline::add(const schedule::Task& task, const schedule::TaskGraph& graph, const Lane& lane,
                   Moment begin, bool has_small_ops) {
  Entry entry{task, graph.needs(task), lane, std::move(begin), Moment::on(lane), has_small_ops};
  const std::scoped_lock lock(mutex_);
  entries_.push_back(std::move(entry));
}

std::vector<Timeline::Span> Timeline::spans() const {
  const std::scoped_lock lock(mutex_);
  // For each lane, a moment at which its stream is idle, and so has the host's time.
  std::map<std::string, Moment> anchors;
  const auto time_of = [&](const Moment& moment, const Lane& lane) {
    if (!moment.event) {
      return moment.host;
    }
    Moment& anchor = anchors[lane.name()];
    if (!anchor.event) {
      lane.stream().synchronize();
      anchor = Moment::on(lane);
      anchor.event->synchronize();
    }
    const std::chrono::duration<double, std::milli> ago(moment.event->elapsedTime(*anchor.event));
    return anchor.host - std::chrono::duration_cast<Clock::duration>(ago);
  };

  std::vector<Span> all;
  std::map<std::string, Clock::time_point> ends;
  for (const Entry& entry : entries_) {
    Clock::time_point begin = time_of(entry.begin, entry.lane);
    // A stream waits for a task's inputs after its first event.
    for (const schedule::Task& need : entry.needs) {
      begin = std::max(begin, ends[to_string(need)]);
    }
    const Clock::time_point end = std::max(begin, time_of(entry.end, entry.lane));
    ends[to_string(entry.task)] = end;
    const bool keeps_up = end - entry.end.host <= (entry.end.host - entry.begin.host) / 2;
    all.push_back({entry.task, begin, end, entry.has_small_ops && keeps_up});
  }
  return all;
}

}  // namespace crosslane::pipeline
