#pragma once

#include <memory>

#include "optimizer/plan.h"

namespace crosslane::optimizer {

/// An optimizer that owns its state, and steps by a plan over it.
class Host {
 public:
  virtual ~Host() = default;

 protected:
  /// Steps, on the way capturing and making state where the plan asks for it. `change` is what the
  /// host has seen change in its own tables, if anything.
  Outcome step_by_plan(const StepSettings& settings, const char* change = nullptr);

 private:
  /// A plan with all the state that there is.
  virtual std::unique_ptr<Plan> capture(const std::string& reason) = 0;
  /// Completes a parameter's state, and keeps it.
  virtual ParameterState make_state(size_t parameter, const StepSettings& settings) = 0;

  std::unique_ptr<Plan> plan_;
};

/// What a parameter's state starts as, keeping any that it has.
ParameterState completed_state(Rule rule, const Options& options, const at::Tensor& param,
                               ParameterState state, double initial_sum);

}  // namespace crosslane::optimizer
