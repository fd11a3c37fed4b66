#pragma once

#include "graph/program.h"

namespace crosslane::graph {

/// A size in terms of the sizes of `inputs`. One that cannot be put so is fixed at its present
/// value, which the tracer that owns the symbol turns into a guard.
Operand size_operand(const c10::SymInt& size, at::TensorList inputs);

}  // namespace crosslane::graph
