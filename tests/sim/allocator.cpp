// The device's blocks, behind PyTorch's allocator interface.
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>

#include "blocks.h"
#include "guard.h"

namespace crosslane::sim {
namespace {

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    const c10::Device device = resolve_device();
    void* data = nbytes == 0 ? nullptr : allocate_block(nbytes, current_stream(device));
    return {data, data, &free_block, device};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    const Use use{"storage copy", enqueue_op(current_stream(resolve_device()))};
    record_access({from, nbytes}, Access::Read, use);
    record_access({to, nbytes}, Access::Write, use);
    std::memcpy(to, from, nbytes);
  }

  // As on CUDA, this does nothing for a pointer with another deleter, even one into a block.
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    count(Counter::RecordStreams);
    if (data.get() && data.get_deleter() == &free_block) {
      keep_block_for(data.get_context(), key_of(stream));
    }
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t /*pool*/) override { release_cached_blocks(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const MemoryUsage usage = memory_usage(resolve_device(device).index());
    c10::CachingDeviceAllocator::DeviceStats stats;
    auto& all =
        stats.allocated_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
    all.current = usage.bytes;
    all.peak = usage.peak_bytes;
    return stats;
  }

  // No running totals are kept.
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}

  void resetPeakStats(c10::DeviceIndex device) override {
    reset_peak_usage(resolve_device(device).index());
  }
};

REGISTER_ALLOCATOR(kSim, new Allocator)

}  // namespace
}  // namespace crosslane::sim
