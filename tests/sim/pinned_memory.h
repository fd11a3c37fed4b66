// Host memory that says it is pinned. A non-blocking copy to the host allocates its result here.
#pragma once

#include <c10/core/Allocator.h>

namespace crosslane::sim {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

}  // namespace crosslane::sim
