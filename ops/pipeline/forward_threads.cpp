#include "pipeline/forward_threads.h"

#include <ATen/Parallel.h>
#include <c10/util/thread_name.h>
#include <unistd.h>

#include <condition_variable>
#include <thread>

#include "core/torch_private.h"
#include "pipeline/lane_threads.h"

namespace crosslane::pipeline {

struct ForwardThread::Baton {
  /// Hands over, and returns when the other side has handed back.
  void pass(bool to_job) {
    std::unique_lock lock(mutex);
    is_with_job = to_job;
    passed.notify_one();
    passed.wait(lock, [&] { return is_with_job != to_job || is_stopping; });
  }

  void serve() {
    c10::setThreadName("crosslane model");
    at::get_num_threads();  // ATen's first use on a thread would reset the lane's share.
    for (pass(false); job; pass(false)) {
      std::exchange(job, nullptr)();
      torch_private::discard_ready_queue();
    }
  }

  std::thread thread;
  std::mutex mutex;
  std::condition_variable passed;
  bool is_with_job = true;
  bool is_stopping = false;
  std::function<void()> job;
};

ForwardThread::ForwardThread() : baton_(std::make_shared<Baton>()), process_(getpid()) {
  std::promise<void> exit;
  exit_ = exit.get_future();
  baton_->thread = std::thread([baton = baton_, exit = std::move(exit)]() mutable {
    exit.set_value_at_thread_exit();
    baton->serve();
  });
  std::unique_lock lock(baton_->mutex);
  baton_->passed.wait(lock, [&] { return !baton_->is_with_job; });
}

ForwardThread::~ForwardThread() {
  // A forked child has the memory and not the thread, whose copy of the pointer keeps the baton.
  if (process_ == getpid()) {
    {
      const std::scoped_lock lock(baton_->mutex);
      baton_->is_stopping = true;
    }
    baton_->passed.notify_one();
    if (exit_.wait_for(LaneThreads::kPatienceAtExit) == std::future_status::ready) {
      baton_->thread.join();
    } else {
      baton_->thread.detach();
    }
  }
}

void ForwardThread::resume() {
  baton_->pass(true);
}

void ForwardThread::yield() {
  baton_->pass(false);
}

std::unique_ptr<ForwardThread> ForwardThreads::take(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(idle_, [](const auto& thread) { return thread->process_ != getpid(); });
  if (idle_.empty()) {
    idle_.push_back(std::make_unique<ForwardThread>());
  }
  std::unique_ptr<ForwardThread> thread = std::move(idle_.back());
  idle_.pop_back();
  thread->baton_->job = std::move(job);
  return thread;
}

void ForwardThreads::give_back(std::unique_ptr<ForwardThread> thread) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(thread));
}

}  // namespace crosslane::pipeline
