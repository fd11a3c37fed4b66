#include "pipeline/progress.h"

#include <chrono>
#include <thread>

namespace crosslane::pipeline {

bool Progress::wait_for(size_t chunk, size_t steps) {
  constexpr std::chrono::microseconds kSpin(200);
  const auto can_go = [&] { return failed_ || steps_[chunk] >= steps; };
  if (spins_ && !can_go()) {
    const auto until = std::chrono::steady_clock::now() + kSpin;
    while (!can_go() && std::chrono::steady_clock::now() < until) {
      std::this_thread::yield();
    }
  }
  if (!can_go()) {
    std::unique_lock lock(mutex_);
    advanced_[steps % advanced_.size()].wait(lock, can_go);
  }
  return !failed_;
}

void Progress::advance(size_t chunk) {
  std::unique_lock lock(mutex_);
  const size_t steps = ++steps_[chunk];
  lock.unlock();
  advanced_[steps % advanced_.size()].notify_all();
}

void Progress::fail(std::exception_ptr error) {
  const std::scoped_lock lock(mutex_);
  if (!error_) {
    error_ = std::move(error);
  }
  failed_ = true;
  for (std::condition_variable& waiters : advanced_) {
    waiters.notify_all();
  }
}

void Progress::rethrow() const {
  if (error_) {
    std::rethrow_exception(error_);
  }
}

}  // namespace crosslane::pipeline
