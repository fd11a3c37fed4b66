#pragma once

#include <ATen/core/Tensor.h>
#include <crosslane/lane.h>

namespace crosslane {

/// Copies a tensor that was made on `prev` to the device of `next`, ready for use there. Between
/// devices the copy runs on a stream of its own. The gradient goes the other way.
CROSSLANE_API at::Tensor copy(const at::Tensor& tensor, const Lane& prev, const Lane& next);

/// Returns a view of a tensor that was made on `prev`, ready for use on `next`, another stream of
/// the same device. In backward, `prev` waits for `next`.
CROSSLANE_API at::Tensor wait(const at::Tensor& tensor, const Lane& prev, const Lane& next);

}  // namespace crosslane
