#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

namespace crosslane::pipeline {

/// How far each micro-batch has come, for lanes to wait on, and the first error.
///
/// A micro-batch's tasks form one chain, so only one lane at a time touches what belongs to it.
class Progress {
 public:
  /// Spinning saves a wake-up, and is worth it only while each lane has a core.
  Progress(size_t chunks, bool spins) : steps_(chunks), spins_(spins) {}

  /// Waits until `steps` tasks of the micro-batch are done. False if the run has failed.
  bool wait_for(size_t chunk, size_t steps);
  void advance(size_t chunk);

  void fail(std::exception_ptr error);
  void rethrow() const;

 private:
  std::vector<std::atomic<size_t>> steps_;
  bool spins_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  /// A lane waits on the one for its step, so that a task wakes only the lane that is next.
  std::array<std::condition_variable, 64> advanced_;
};

}  // namespace crosslane::pipeline
