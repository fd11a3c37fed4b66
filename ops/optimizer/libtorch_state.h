// The options and state of the torch::optim classes, in the plan's terms.
#pragma once

#include "optimizer/entry.h"

namespace torch::optim {
class Optimizer;
class OptimizerOptions;
class OptimizerParamState;
}  // namespace torch::optim

namespace crosslane::optimizer {

/// The fields of one parameter's state. Null where the class has none.
struct StateFields {
  std::array<at::Tensor*, kStateSlots> slots{};
  int64_t* step = nullptr;
};

struct LibtorchClass {
  /// Null for a class with no fast path, which any subclass is, as it may have its own step.
  static const LibtorchClass* of(const torch::optim::Optimizer& optimizer);

  Rule rule;
  Options (*options)(const torch::optim::OptimizerOptions&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*new_state)();
  StateFields (*fields)(torch::optim::OptimizerParamState&);
};

/// What Adagrad's sum starts at; 0 for other options.
double initial_sum(const torch::optim::OptimizerOptions& options);

}  // namespace crosslane::optimizer
