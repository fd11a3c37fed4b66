// The kernels of fork and join.
//
//     x ──► ...                 y ──► Join ──► ...
//     └───► Fork ──► phony ────────────┘              in backward, x's maker waits for Join
#pragma once

#include <crosslane/dependency.h>

namespace crosslane {

/// A tensor with no elements, on a device.
at::Tensor make_phony(c10::Device device);

/// Leads the second edge of `result`'s new node straight to what `phony` was forked from. The order
/// is the same, and backward has one node less to run.
void bypass_fork(const at::Tensor& result, const at::Tensor& phony);

namespace kernels {

std::tuple<at::Tensor, at::Tensor> fork(const at::Tensor& tensor);

at::Tensor phony_of(const at::Tensor& tensor);
at::Tensor phony_of_autograd(const at::Tensor& tensor);

at::Tensor join(const at::Tensor& tensor, const at::Tensor& phony);
at::Tensor join_view(const at::Tensor& tensor, const at::Tensor& phony);
at::Tensor join_autograd(const at::Tensor& tensor, const at::Tensor& phony);

}  // namespace kernels
}  // namespace crosslane
