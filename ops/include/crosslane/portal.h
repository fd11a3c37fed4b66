#pragma once

#include <ATen/core/Tensor.h>
#include <crosslane/lane.h>

#include <cstdint>
#include <optional>

namespace crosslane {

/// Takes a tensor out of the main flow at one point (blue) and gives it back at a later one
/// (orange), so that nothing between holds it. An undefined tensor stands for None.
///
///     Portal portal(skip);
///     main = join(main, portal.blue());
///     ...
///     auto [forked, phony] = fork(main);
///     main = forked + portal.orange(phony);
class CROSSLANE_API Portal {
 public:
  /// With a `tensor_life`, each blue, orange or use_tensor spends one, and the last lets go.
  explicit Portal(at::Tensor tensor, std::optional<int64_t> tensor_life = std::nullopt);

  /// Hides the tensor and returns an empty phony.
  at::Tensor blue();
  /// Returns the tensor, without copying it.
  at::Tensor orange(const at::Tensor& phony);
  /// Moves the hidden tensor to the device of `next`, and its gradient back. Returns a phony there.
  at::Tensor copy(const Lane& prev, const Lane& next, const at::Tensor& phony);

  at::Tensor tensor() const;
  std::optional<int64_t> tensor_life() const { return life_; }
  /// Throws if the tensor has been removed.
  void check_tensor_life() const;
  void put_tensor(at::Tensor tensor, std::optional<int64_t> tensor_life = std::nullopt);
  at::Tensor use_tensor();

  /// The gradient that waits in the portal, if any. The latest blue takes it in its backward.
  at::Tensor grad() const;
  /// Adds to the waiting gradient.
  void put_grad(const at::Tensor& grad);
  /// Takes the waiting gradient out. Throws if there is none.
  at::Tensor use_grad();

 private:
  bool holds_none() const { return !tensor_.defined() && !ticket_.defined(); }
  at::Tensor hide();
  const at::Tensor& ticket();
  void spend_life();

  at::Tensor tensor_;
  at::Tensor ticket_;
  at::Tensor mailbox_;
  std::optional<int64_t> life_;
};

}  // namespace crosslane
