#include "portal/mailbox.h"

#include "portal/carrier.h"

namespace crosslane {

using MailboxCarrier = Carrier<c10::intrusive_ptr<Mailbox>>;

c10::intrusive_ptr<Mailbox> Mailbox::of(const std::optional<at::Tensor>& phony) {
  const auto* carried = phony ? MailboxCarrier::cargo_of(*phony) : nullptr;
  return carried != nullptr ? *carried : c10::make_intrusive<Mailbox>();
}

at::Tensor Mailbox::phony_with(c10::intrusive_ptr<Mailbox> mailbox, c10::Device device) {
  at::Tensor phony =
      MailboxCarrier::make(std::move(mailbox), {0}, at::TensorOptions(device).dtype(at::kFloat));
  phony.unsafeGetTensorImpl()->set_sizes_contiguous({0});  // The strides of any other phony.
  return phony;
}

void Mailbox::put(const at::Tensor& grad) {
  const std::scoped_lock lock(mutex_);
  grad_.add(grad);
}

at::Tensor Mailbox::peek() {
  const std::scoped_lock lock(mutex_);
  return grad_.read();
}

at::Tensor Mailbox::take() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!grad_.empty(), "crosslane.Portal: the grad in the portal has been removed or was ",
              "never set; call put_grad before each use_grad");
  return grad_.take();
}

int64_t Mailbox::address_to_new_blue() {
  const std::scoped_lock lock(mutex_);
  return ++latest_blue_;
}

at::Tensor Mailbox::collect(int64_t blue) {
  const std::scoped_lock lock(mutex_);
  return blue == latest_blue_ && !grad_.empty() ? grad_.take() : at::Tensor();
}

at::Tensor put_in_mailbox(const std::optional<at::Tensor>& phony, const at::Tensor& grad) {
  auto mailbox = Mailbox::of(phony);
  mailbox->put(grad);
  return Mailbox::phony_with(std::move(mailbox), c10::kCPU);
}

}  // namespace crosslane
