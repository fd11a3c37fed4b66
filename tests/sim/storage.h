// Storages in device memory, allocated on the device's current stream.
#pragma once

#include <c10/core/Storage.h>

namespace crosslane::sim {

c10::Storage new_storage(c10::Device device, size_t nbytes);

// Moves the storage to a new block, and keeps as much of its data as fits.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace crosslane::sim
