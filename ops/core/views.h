// Ops that return their input must return a true view of it. A detached alias would let a write
// through one handle change the other's values and not its history: a silently wrong gradient.
#pragma once

#include <ATen/core/Tensor.h>

namespace crosslane {

/// A new handle on the tensor's memory; a copy of a sparse tensor, which has no views.
inline at::Tensor alias_of(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided ? tensor.alias() : tensor.clone();
}

/// Tells autograd that `alias`, fresh from a kernel, is a view of `base`.
at::Tensor track_view(const at::Tensor& base, const at::Tensor& alias);

/// The same, for a view that uses `phony`. After a write, as by an in-place ReLU, autograd rebuilds
/// a view's history from its base, and would otherwise drop the edge to the phony.
at::Tensor track_joined_view(const at::Tensor& base, const at::Tensor& alias,
                             const at::Tensor& phony);

/// Lifts the ban on writing to a view of `base` that a custom Function returned.
void allow_writes(const at::Tensor& view, const at::Tensor& base);

}  // namespace crosslane
