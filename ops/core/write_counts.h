// Autograd's count of the writes to a tensor. An inference tensor keeps none.
#pragma once

#include <ATen/core/Tensor.h>

namespace crosslane {

/// It is 0 for a tensor that keeps no count.
inline uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

/// For a write that ATen did not count, such as one through a pointer.
inline void note_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace crosslane
