#include "pipeline/schedule.h"

#include <c10/util/Exception.h>

#include <algorithm>

namespace crosslane::pipeline {
namespace {

/// When a task would start if each stage had its own lane and each task took one tick. A task
/// comes later than all that it needs, so lanes that keep to this order cannot deadlock.
size_t tick_of(const Task& task, Schedule schedule, size_t stages, size_t chunks) {
  const size_t to_the_end = stages - 1 - task.stage;
  if (schedule == Schedule::kGpipe) {
    // Backward starts with the last micro-batch, which is the one that kept its activations.
    return task.backward ? stages + chunks + to_the_end + (chunks - 1 - task.chunk)
                         : task.stage + task.chunk;
  }
  if (task.backward) {
    return stages + to_the_end + 2 * task.chunk;
  }
  return task.stage + (task.chunk <= to_the_end ? task.chunk : 2 * task.chunk);
}

}  // namespace

Schedule schedule_named(const std::string& name) {
  TORCH_CHECK_VALUE(name == "gpipe" || name == "1f1b", "crosslane.Pipeline: schedule is '", name,
                    "'; it must be '1f1b' or 'gpipe'");
  return name == "gpipe" ? Schedule::kGpipe : Schedule::kOneForwardOneBackward;
}

std::vector<std::vector<Task>> schedule_tasks(Schedule schedule, Passes passes,
                                              const std::vector<size_t>& lane_of_stage,
                                              size_t chunks) {
  const size_t stages = lane_of_stage.size();
  std::vector<std::vector<Task>> lanes(std::ranges::max(lane_of_stage) + 1);
  for (size_t stage = 0; stage < stages; ++stage) {
    for (size_t chunk = 0; chunk < chunks; ++chunk) {
      for (const bool backward : {false, true}) {
        if (passes != (backward ? Passes::kForward : Passes::kBackward)) {
          lanes[lane_of_stage[stage]].push_back({stage, chunk, backward});
        }
      }
    }
  }
  const Schedule order = passes == Passes::kBoth ? schedule : Schedule::kGpipe;
  for (std::vector<Task>& tasks : lanes) {
    std::ranges::stable_sort(
        tasks, {}, [&](const Task& task) { return tick_of(task, order, stages, chunks); });
  }
  return lanes;
}

std::string to_string(const Task& task) {
  return c10::str(task.backward ? 'B' : 'F', task.stage, '.', task.chunk);
}

}  // namespace crosslane::pipeline
