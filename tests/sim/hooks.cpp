// What PyTorch's device-agnostic code asks of an accelerator.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "guard.h"
#include "pinned_memory.h"
#include "storage.h"

namespace crosslane::sim {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }

  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }

  c10::DeviceIndex getCurrentDevice() const override { return resolve_device().index(); }

  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return c10::impl::getDeviceGuardImpl(kSim)->exchangeDevice({kSim, device}).index();
  }

  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator({kSim, device});
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator({kSim, device});
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

[[maybe_unused]] const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace
}  // namespace crosslane::sim
