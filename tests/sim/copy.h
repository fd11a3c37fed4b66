// Copies within a device, between devices, and to and from the host, ordered as CUDA's are.
#pragma once

#include <ATen/core/Tensor.h>

namespace crosslane::sim {

at::Tensor& copy_(at::Tensor& target, const at::Tensor& source, bool non_blocking);

}  // namespace crosslane::sim
