#include "core/dependency.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/dispatch.h"
#include "core/views.h"

namespace crosslane {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor call_phony_of(const at::Tensor& tensor) {
  static const auto op = find_op<decltype(kernels::phony_of)>("crosslane::_phony_of");
  return op.call(tensor);
}

/// A sparse tensor has no views.
at::Tensor alias_of(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided ? tensor.alias() : tensor.clone();
}

struct Fork : torch::autograd::Function<Fork> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& tensor) {
    ctx->set_materialize_grads(false);
    const at::AutoDispatchBelowADInplaceOrView below;
    return call_phony_of(tensor);
  }

  static variable_list backward(AutogradContext* /*ctx*/, const variable_list& /*grads*/) {
    return {at::Tensor()};
  }
};

struct Join : torch::autograd::Function<Join> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& tensor,
                            const at::Tensor& phony) {
    ctx->set_materialize_grads(false);
    const at::AutoDispatchBelowAutograd below;
    return join(tensor, phony);
  }

  static variable_list backward(AutogradContext* /*ctx*/, const variable_list& grads) {
    return {grads[0], at::Tensor()};
  }
};

}  // namespace

at::Tensor make_phony(c10::Device device) {
  return at::empty({0}, at::TensorOptions(device).dtype(at::kFloat));
}

void bypass_fork(const at::Tensor& result, const at::Tensor& phony) {
  const auto& fork_node = phony.grad_fn();
  const auto& node = result.grad_fn();
  if (node && fork_node && typeid(*fork_node.get()) == typeid(torch::autograd::CppNode<Fork>)) {
    node->set_next_edge(1, fork_node->next_edge(0));
  }
}

std::tuple<at::Tensor, at::Tensor> fork(const at::Tensor& tensor) {
  return {tensor, call_phony_of(tensor)};
}

at::Tensor join(const at::Tensor& tensor, const at::Tensor& phony) {
  static const auto op = find_op<decltype(kernels::join)>("crosslane::join");
  return op.call(tensor, phony);
}

namespace kernels {

std::tuple<at::Tensor, at::Tensor> fork(const at::Tensor& tensor) {
  return {alias_of(tensor), call_phony_of(tensor)};
}

at::Tensor phony_of(const at::Tensor& tensor) {
  return make_phony(tensor.device());
}

at::Tensor phony_of_autograd(const at::Tensor& tensor) {
  return has_tangent(tensor) ? phony_of(tensor) : Fork::apply(tensor);
}

at::Tensor join(const at::Tensor& tensor, const at::Tensor& /*phony*/) {
  return alias_of(tensor);
}

at::Tensor join_view(const at::Tensor& tensor, const at::Tensor& phony) {
  at::Tensor alias = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return crosslane::join(tensor, phony);
  }();
  if (tensor.layout() != at::kStrided) {
    return alias;
  }
  // Replaying the join keeps the edge when the result is written to, as by an in-place ReLU.
  return track_view(tensor, alias,
                    [phony](const at::Tensor& base) { return crosslane::join(base, phony); });
}

at::Tensor join_autograd(const at::Tensor& tensor, const at::Tensor& phony) {
  if (has_tangent({tensor, phony})) {
    return alias_of(tensor);
  }
  at::Tensor joined = Join::apply(tensor, phony);
  bypass_fork(joined, phony);
  allow_writes(joined, tensor);
  return joined;
}

}  // namespace kernels
}  // namespace crosslane
