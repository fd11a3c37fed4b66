#pragma once

#include <ATen/core/Tensor.h>
#include <crosslane/export.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace torch::optim {
class Optimizer;
}

namespace crosslane {

/// A fast step for a torch::optim optimizer, which keeps its own options and state and must
/// outlive this. SGD, Adam, AdamW, RMSprop and Adagrad have one; others take their own step.
class CROSSLANE_API CapturedOptimizer {
 public:
  explicit CapturedOptimizer(torch::optim::Optimizer& optimizer,
                             std::optional<double> max_grad_norm = std::nullopt);
  CapturedOptimizer(CapturedOptimizer&&) noexcept;
  CapturedOptimizer& operator=(CapturedOptimizer&&) noexcept;
  ~CapturedOptimizer();

  at::Tensor step(const std::function<at::Tensor()>& closure = nullptr);
  void zero_grad(bool set_to_none = true);

  /// The gradients' global norm before the last step clipped it; undefined without clipping.
  at::Tensor grad_norm() const;
  /// How often the plan was made, and why the last time.
  int64_t captures() const;
  std::string last_reason() const;

 private:
  struct State;
  State& state() const;

  std::unique_ptr<State> state_;
};

/// With `max_grad_norm`, each step clips the gradients by their global norm.
[[nodiscard]] inline CapturedOptimizer capture_optimizer(
    torch::optim::Optimizer& optimizer, std::optional<double> max_grad_norm = std::nullopt) {
  return CapturedOptimizer(optimizer, max_grad_norm);
}

}  // namespace crosslane
