#pragma once

#include <ATen/core/Tensor.h>
#include <crosslane/export.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace crosslane {

/// Takes one slice of each of `xs`, and the `args`. It may close over tensors and modules.
using MapBody = std::function<std::vector<at::Tensor>(at::TensorList slices, at::TensorList args)>;

/// Stacks `body(slices, args)` over the leading dimension of `xs`, vectorised where it can be.
/// Without a `chunk_size`, the number of slices that run at once is chosen to fit the cache.
CROSSLANE_API std::vector<at::Tensor> map(const MapBody& body, at::TensorList xs,
                                          at::TensorList args = {},
                                          std::optional<int64_t> chunk_size = std::nullopt);

/// The same for one input and one output.
CROSSLANE_API at::Tensor map(const std::function<at::Tensor(const at::Tensor&)>& body,
                             const at::Tensor& xs,
                             std::optional<int64_t> chunk_size = std::nullopt);

/// The same for a body that `trace_body` wrote: the op crosslane::map.
CROSSLANE_API std::vector<at::Tensor> map(const std::string& body, at::TensorList xs,
                                          at::TensorList args = {},
                                          std::optional<int64_t> chunk_size = std::nullopt);

struct MapExplanation {
  bool vectorised;
  int64_t chunk_size;
  std::string reason;
};

/// How `map` would run this job, and why. Runs the body on one slice.
CROSSLANE_API MapExplanation explain_map(const MapBody& body, at::TensorList xs,
                                         at::TensorList args = {},
                                         std::optional<int64_t> chunk_size = std::nullopt);

/// The body as versioned text. Throws if the text cannot hold what the body does.
CROSSLANE_API std::string trace_body(const MapBody& body, at::TensorList example_slices,
                                     at::TensorList args = {});

}  // namespace crosslane
