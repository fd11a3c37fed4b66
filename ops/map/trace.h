// Recording a body so that it can be stored.
#pragma once

#include "map/recorder.h"

namespace crosslane::mapping {

struct Traced {
  Recording recording;
  Tensors outputs;
};

/// Runs the body on stand-ins for `inputs`, of which the first `slice_count` are slices, and
/// records it. Throws if the text of the recording would not do what the body does.
Traced trace(Body& body, at::TensorList inputs, size_t slice_count);

/// The text of a body that takes all its tensors as inputs.
std::string trace_closed(Body& body, at::TensorList inputs, size_t slice_count);

/// A slice of each of `xs` to trace with: the first, or zeros where that cannot be had.
Tensors example_slices(at::TensorList xs);

}  // namespace crosslane::mapping
