#include "storage.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "guard.h"

namespace crosslane::sim {

c10::Storage new_storage(c10::Device device, size_t nbytes) {
  const c10::DeviceGuard on_device(device);
  return c10::Storage(c10::Storage::use_byte_size_t(), nbytes, c10::GetAllocator(kSim),
                      /*resizable=*/true);
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard on_device(storage.device());
  c10::Allocator* allocator = c10::GetAllocator(kSim);
  c10::DataPtr data = allocator->allocate(nbytes);
  if (const size_t kept = std::min(nbytes, storage.nbytes()); kept > 0) {
    allocator->copy_data(data.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(nbytes);
}

}  // namespace crosslane::sim
