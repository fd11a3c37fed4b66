#include "pipeline/turns.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace crosslane::pipeline {
namespace {

constexpr std::chrono::microseconds kShortTask(100);
constexpr std::chrono::microseconds kSmallOp(50);
constexpr int kPatience = 3;

}  // namespace

bool Turns::are_small(size_t ops, Clock::duration time) {
  return time < kSmallOp * ops;
}

void Turns::Taker::begin(const schedule::Task& task) {
  record_ = &turns_.records_[task.stage * schedule::kKinds + static_cast<size_t>(task.kind)];
  // A task that fights for the GIL cannot show that its ops are small. The very first runs alone.
  const bool is_new = task.kind == schedule::Kind::kForward && task.micro_batch == 0;
  const Record& usual = is_new && task.stage > 0 ? turns_.first_ : *record_;
  is_first_ = is_new && task.stage == 0;
  const bool wants_the_gil = task.kind == schedule::Kind::kForward || record_->has_small_ops;
  if (wants_the_gil && record_->shortest <= kShortTask) {
    spin_for_turn();
  } else if (usual.has_small_ops) {
    sleep_for_turn();
  } else {
    pass();
  }
  begin_ = Clock::now();
  if (has_turn_) {
    turns_.deadline_ = begin_ + kPatience * std::max<Clock::duration>(usual.shortest, kShortTask);
  }
}

void Turns::Taker::spin_for_turn() {
  const Clock::time_point earliest = Clock::now() + kPatience * kShortTask;
  while (!has_turn_ && Clock::now() < std::max(earliest, turns_.deadline_.load())) {
    has_turn_ = !turns_.is_taken_ && !turns_.is_taken_.exchange(true);
    if (!has_turn_) {
      std::this_thread::yield();
    }
  }
}

void Turns::Taker::sleep_for_turn() {
  const Clock::time_point earliest = Clock::now() + kPatience * kShortTask;
  std::unique_lock lock(turns_.mutex_);
  has_turn_ = has_turn_ || !turns_.is_taken_.exchange(true);
  while (!has_turn_) {
    const Clock::time_point deadline = std::max(earliest, turns_.deadline_.load());
    if (Clock::now() >= deadline) {
      return;
    }
    turns_.passed_.wait_until(lock, deadline);
    has_turn_ = !turns_.is_taken_.exchange(true);
  }
}

void Turns::Taker::end(size_t ops) {
  const Clock::duration time = Clock::now() - begin_;
  record_->shortest = std::min(record_->shortest, time);
  record_->has_small_ops |= are_small(ops, time);
  if (is_first_) {
    turns_.first_ = *record_;
  }
}

void Turns::Taker::pass() {
  if (std::exchange(has_turn_, false)) {
    {
      const std::scoped_lock lock(turns_.mutex_);
      turns_.is_taken_ = false;
    }
    turns_.passed_.notify_one();
  }
}

}  // namespace crosslane::pipeline
