// Random numbers: each generator of the device wraps a CPU generator of its own.
#pragma once

#include <ATen/core/Generator.h>

namespace crosslane::sim {

at::Generator new_generator(c10::Device device);
const at::Generator& default_generator(c10::Device device);

// What a CPU kernel draws from in place of `generator`, which must be the device's.
at::Generator host_generator(const at::Generator& generator);

}  // namespace crosslane::sim
