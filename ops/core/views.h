// Ops that return their input must return a true view of it. A detached alias would let a write
// through one handle change the other's values and not its history: a silently wrong gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace crosslane {

using ViewReplay = std::function<at::Tensor(const at::Tensor& base)>;

/// Tells autograd that `alias`, fresh from a kernel, is a view of `base`. After a write, autograd
/// rebuilds a view's history from its base: by `replay` if given, or else as a plain view.
at::Tensor track_view(const at::Tensor& base, const at::Tensor& alias, ViewReplay replay = {});

/// Lifts the ban on writing to a view of `base` that a custom Function returned.
void allow_writes(const at::Tensor& view, const at::Tensor& base);

}  // namespace crosslane
