// Choosing how a map runs.
//
//     not vectorisable        slice by slice, with ordinary autograd
//     small                   once under vmap, with ordinary autograd
//     large                   in chunks, replayed in backward
//     large, not replayable   in chunks, with ordinary autograd
#pragma once

#include <crosslane/map.h>

#include "map/body.h"

namespace crosslane::mapping {

Tensors run_map(Body& body, at::TensorList xs, std::optional<int64_t> chunk_size);

MapExplanation explain(Body& body, at::TensorList xs, std::optional<int64_t> chunk_size);

}  // namespace crosslane::mapping
