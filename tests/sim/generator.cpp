#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <vector>

#include "guard.h"

namespace crosslane::sim {
namespace {

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  GeneratorImpl(c10::Device device, at::Generator host)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  static c10::DeviceType device_type() { return kSim; }

  const at::Generator& host() const { return host_; }

  void set_current_seed(uint64_t seed) override { host_.set_current_seed(seed); }

  uint64_t current_seed() const override { return host_.current_seed(); }

  uint64_t seed() override { return host_.seed(); }

  void set_offset(uint64_t offset) override { host_.set_offset(offset); }

  uint64_t get_offset() const override { return host_.get_offset(); }

  void set_state(const c10::TensorImpl& state) override {
    host_.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  GeneratorImpl* clone_impl() const override { return new GeneratorImpl(device(), host_.clone()); }

  at::Generator host_;
};

}  // namespace

at::Generator new_generator(c10::Device device) {
  return at::make_generator<GeneratorImpl>(resolve_device(device.index()),
                                           at::detail::createCPUGenerator());
}

const at::Generator& default_generator(c10::Device device) {
  // Never destroyed: Python may hold these, and is gone before static destructors run.
  static const auto* generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (c10::DeviceIndex index = 0; index < kDeviceCount; ++index) {
      made->push_back(new_generator({kSim, index}));
    }
    return made;
  }();
  return generators->at(resolve_device(device.index()).index());
}

at::Generator host_generator(const at::Generator& generator) {
  return at::check_generator<GeneratorImpl>(generator)->host();
}

}  // namespace crosslane::sim
