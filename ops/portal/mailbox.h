#pragma once

#include <ATen/core/ivalue.h>

#include <mutex>

#include "input_buffer/slot.h"

namespace crosslane {

/// Where a portal's gradient waits when its two ends lie in different autograd graphs.
class Mailbox : public torch::CustomClassHolder {
 public:
  /// The mailbox that a phony carries, or a new one if it carries none.
  static c10::intrusive_ptr<Mailbox> of(const std::optional<at::Tensor>& phony);
  static at::Tensor phony_with(c10::intrusive_ptr<Mailbox> mailbox, c10::Device device);

  void put(const at::Tensor& grad);
  at::Tensor peek();
  /// Throws if there is no gradient.
  at::Tensor take();

  /// Numbers a blue. Only the latest one collects, as earlier ones hid other tensors.
  int64_t address_to_new_blue();
  at::Tensor collect(int64_t blue);

 private:
  std::mutex mutex_;
  Slot grad_;
  int64_t latest_blue_ = 0;
};

/// Adds to the gradient in a phony's mailbox, and returns a phony that carries that mailbox.
at::Tensor put_in_mailbox(const std::optional<at::Tensor>& phony, const at::Tensor& grad);

}  // namespace crosslane
