// Between C++'s undefined tensors and TorchScript's None.
#pragma once

#include <ATen/core/Tensor.h>

namespace crosslane::plugin {

using MaybeTensor = std::optional<at::Tensor>;

inline MaybeTensor or_none(at::Tensor tensor) {
  return tensor.defined() ? MaybeTensor(std::move(tensor)) : std::nullopt;
}

inline at::Tensor or_undefined(MaybeTensor tensor) {
  return std::move(tensor).value_or(at::Tensor());
}

}  // namespace crosslane::plugin
