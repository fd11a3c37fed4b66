#pragma once

#include <ATen/core/Tensor.h>
#include <crosslane/export.h>

#include <tuple>

namespace crosslane {

/// Returns `tensor` and an empty phony. In backward, whatever made `tensor` waits for
/// whatever used the phony.
CROSSLANE_API std::tuple<at::Tensor, at::Tensor> fork(const at::Tensor& tensor);

/// Returns a view of `tensor` that uses `phony`. The edge carries no gradient.
CROSSLANE_API at::Tensor join(const at::Tensor& tensor, const at::Tensor& phony);

}  // namespace crosslane
