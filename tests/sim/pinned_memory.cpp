#include "pinned_memory.h"

#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <set>

namespace crosslane::sim {
namespace {

class PinnedAllocator final : public c10::Allocator {
 public:
  // Never destroyed: tensors may be freed after static destructors have run.
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    if (data) {
      const std::lock_guard lock(mutex_);
      live_.insert(data);
    }
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  bool owns(const void* data) {
    const std::lock_guard lock(mutex_);
    return live_.contains(data);
  }

 private:
  static void release(void* data) {
    const std::lock_guard lock(instance().mutex_);
    instance().live_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::set<const void*> live_;
};

}  // namespace

c10::Allocator* pinned_allocator() {
  return &PinnedAllocator::instance();
}

bool is_pinned(const void* data) {
  return PinnedAllocator::instance().owns(data);
}

}  // namespace crosslane::sim
