// Device memory: blocks that are cached per stream, as CUDA's allocator caches them, and checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "history.h"

namespace crosslane::sim {

void* allocate_block(size_t nbytes, StreamKey owner);

// The owner may reuse the block at once, so this reports each use that is neither ordered before
// the owner's next op nor protected by `keep_block_for`, whether or not the block is ever reused.
void free_block(void* data);

// Once freed, the block stays out of use until the stream has done the work queued by then.
void keep_block_for(void* data, StreamKey stream);

void release_cached_blocks();

// `run_bytes` bytes at each of the offsets from `data`.
struct Footprint {
  const void* data;
  size_t run_bytes;
  std::vector<size_t> offsets{0};
};

// Ignores memory that is in no block.
void record_access(const Footprint& footprint, Access access, const Use& use);

struct MemoryUsage {
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
};

MemoryUsage memory_usage(int device);
void reset_peak_usage(int device);

}  // namespace crosslane::sim
