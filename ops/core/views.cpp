#include "core/views.h"

#include <torch/csrc/autograd/VariableTypeUtils.h>

namespace crosslane {
namespace {

namespace autograd = torch::autograd;
using autograd::CreationMeta;

class ReplayedView final : public autograd::ViewFunc {
 public:
  explicit ReplayedView(ViewReplay replay) : replay_(std::move(replay)) {}

  at::Tensor operator()(const at::Tensor& base) const override { return replay_(base); }

  std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> /*sizes*/,
      std::optional<std::vector<at::Tensor>> /*tensors*/) const override {
    return std::make_unique<ReplayedView>(replay_);
  }

 private:
  ViewReplay replay_;
};

CreationMeta creation_meta_of_this_mode() {
  if (c10::InferenceMode::is_enabled()) {
    return CreationMeta::INFERENCE_MODE;
  }
  return at::GradMode::is_enabled() ? CreationMeta::DEFAULT : CreationMeta::NO_GRAD_MODE;
}

}  // namespace

at::Tensor track_view(const at::Tensor& base, const at::Tensor& alias, ViewReplay replay) {
  const auto plain_view = [](const at::Tensor& tensor) { return tensor.alias(); };
  // Tracers replay a subclass's views later, on other tensors than those that `replay` holds.
  if (base.key_set().has(c10::DispatchKey::Python) ||
      (!replay && !base.unsafeGetTensorImpl()->support_as_strided())) {
    replay = plain_view;
  }
  if (!replay) {
    return autograd::as_view(base, alias, true, true, nullptr, nullptr,
                             creation_meta_of_this_mode());
  }
  return autograd::as_view(base, alias, true, true,
                           std::make_unique<ReplayedView>(std::move(replay)), plain_view,
                           creation_meta_of_this_mode());
}

void allow_writes(const at::Tensor& view, const at::Tensor& base) {
  auto* meta = autograd::impl::get_view_autograd_meta(view);
  if (meta == nullptr || !meta->has_bw_view()) {
    return;
  }
  CreationMeta allowed = creation_meta_of_this_mode();
  if (auto* parent = autograd::impl::get_view_autograd_meta(base);
      parent && parent->has_bw_view()) {
    allowed = autograd::propagate_creation_meta(parent->get_creation_meta(), allowed);
  }
  meta->set_creation_meta(allowed);
}

}  // namespace crosslane
