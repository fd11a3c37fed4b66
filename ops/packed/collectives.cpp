// What a packed variable does across its components.
#include "packed/collectives.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <crosslane/input_buffer.h>

#include "core/plain.h"
#include "core/streams.h"

namespace crosslane {
namespace {

/// Borrows the components from their lanes: the work in its scope runs on the current streams,
/// after all that the lanes have queued, and before all that they queue next.
class Borrow {
 public:
  explicit Borrow(const PackedVariable& variable) : variable_(variable) {
    for (size_t index = 0; index < variable.components().size(); ++index) {
      take(variable.components()[index], index);
    }
  }

  void take(const at::Tensor& tensor, size_t index) const {
    hand_over(tensor, variable_.devices()[index].stream(), current_stream(tensor.device()));
  }

  void give_back(const at::Tensor& tensor, size_t index) const {
    hand_over(tensor, current_stream(tensor.device()), variable_.devices()[index].stream());
  }

  void fill_all(const at::Tensor& source) const {
    const auto& components = variable_.components();
    for (const at::Tensor& component : components) {
      if (!component.is_same(source)) {
        component.copy_(source);
      }
    }
    for (size_t index = 0; index < components.size(); ++index) {
      give_back(components[index], index);
    }
  }

 private:
  const PackedVariable& variable_;
  at::NoGradGuard no_grad_;
};

}  // namespace

void check_readable(const PackedVariable& variable, const char* method) {
  for (size_t index = 0; index < variable.components().size(); ++index) {
    const at::Tensor& component = variable.components()[index];
    TORCH_CHECK_VALUE(!component.is_meta(), "crosslane.PackedVariable.", method,
                      ": the component on ", variable.devices()[index].name(),
                      " is on the meta device and has no data");
    TORCH_CHECK_VALUE(component.layout() != at::kStrided || !are_plain(component) ||
                          torch_private::storage_initialized(component),
                      "crosslane.PackedVariable.", method, ": the storage of the component on ",
                      variable.devices()[index].name(), " has been freed; resize it back first");
  }
}

void check_fillable(const PackedVariable& variable, const char* method, const at::Tensor& source) {
  check_readable(variable, method);
  for (size_t index = 0; index < variable.components().size(); ++index) {
    const at::Tensor& component = variable.components()[index];
    const bool is_expanded = component.layout() == at::kStrided && !component.is_nested() &&
                             component.sym_numel() > 0 &&
                             at::has_internal_overlap(component) == at::MemOverlap::Yes;
    const bool is_locked = component.is_inference() && !c10::InferenceMode::is_enabled();
    TORCH_CHECK_VALUE(component.is_same(source) || !(is_expanded || is_locked),
                      "crosslane.PackedVariable.", method, ": the component on ",
                      variable.devices()[index].name(),
                      is_expanded ? " is expanded" : " was made in inference mode",
                      ", and cannot be written to; pack a clone of it");
  }
}

const PackedVariable& PackedVariable::broadcast(const Lane& source) const {
  const at::Tensor original = get_var_on_device(source);
  check_fillable(*this, "broadcast", original);
  Borrow(*this).fill_all(original);
  return *this;
}

const PackedVariable& PackedVariable::all_reduce() const {
  check_fillable(*this, "all_reduce");
  const Borrow borrowed(*this);
  const c10::Device home = components()[0].device();
  borrowed.fill_all(
      accumulate(c10::fmap(components(), [&](const at::Tensor& one) { return one.to(home); })));
  return *this;
}

const PackedVariable& PackedVariable::reduce_grads() const {
  check_readable(*this, "reduce_grads");
  const Borrow borrowed(*this);
  const auto& tensors = components();
  InputBuffer sum(1);
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto is_this = [&](const at::Tensor& other) { return other.is_same(tensors[index]); };
    // Two lanes of one device may share a tensor, whose gradient already holds both shares.
    const bool repeated = std::ranges::any_of(at::TensorList(tensors).slice(0, index), is_this);
    if (const at::Tensor& grad = tensors[index].grad(); grad.defined()) {
      borrowed.take(grad, index);
      sum.add(0, repeated ? at::Tensor() : grad.to(tensors[0].device()));
    }
  }
  const at::Tensor total = sum.variables()[0];
  for (size_t index = 0; total.defined() && index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (tensor.requires_grad() || tensor.grad().defined()) {
      // A gradient is laid out like its tensor, as fused optimizers need.
      tensor.mutable_grad() =
          total.layout() == at::kStrided
              ? at::empty_like(tensor, total.scalar_type()).copy_(total)
              : total.to(tensor.device(), total.scalar_type(), /*non_blocking=*/false, true);
      borrowed.give_back(tensor.grad(), index);
    }
  }
  return *this;
}

}  // namespace crosslane
