// A schedule is a pure function from the shape of a pipeline to each lane's list of tasks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace crosslane::pipeline {

enum class Schedule : uint8_t { kGpipe, kOneForwardOneBackward };
enum class Passes : uint8_t { kForward, kBackward, kBoth };

/// From "gpipe" or "1f1b".
Schedule schedule_named(const std::string& name);

struct Task {
  size_t stage;
  size_t chunk;
  bool backward;

  bool operator==(const Task&) const = default;
};

/// The tasks of each lane, in order. `lane_of_stage` numbers the lanes from 0.
std::vector<std::vector<Task>> schedule_tasks(Schedule schedule, Passes passes,
                                              const std::vector<size_t>& lane_of_stage,
                                              size_t chunks);

/// As in "F0.2" for the forward pass of stage 0 on micro-batch 2.
std::string to_string(const Task& task);

}  // namespace crosslane::pipeline
