#include <ATen/ATen.h>

#include "core/torch_private.h"
#include "core/write_counts.h"
#include "optimizer/passes.h"

namespace crosslane::optimizer {
namespace {

using Tensors = std::vector<at::Tensor>;

/// ATen has no fused RMSprop.
void rmsprop(const Tensors& params, Tensors grads, const std::array<Tensors, kStateSlots>& slots,
             const Options& options, const at::Tensor& lr) {
  const auto& [square_avg, momentum_buffer, grad_avg] = slots;
  if (options.maximize != 0) {
    grads = torch_private::_foreach_neg(grads);
  }
  if (options.weight_decay != 0) {
    grads = torch_private::_foreach_add(grads, params, options.weight_decay);
  }
  torch_private::_foreach_mul_(square_avg, options.alpha);
  torch_private::_foreach_addcmul_(square_avg, grads, grads, 1 - options.alpha);
  if (!grad_avg.empty()) {
    torch_private::_foreach_lerp_(grad_avg, grads, 1 - options.alpha);
  }
  const Tensors spread = torch_private::_foreach_sqrt(
      grad_avg.empty() ? square_avg
                       : torch_private::_foreach_addcmul(square_avg, grad_avg, grad_avg, -1));
  torch_private::_foreach_add_(spread, options.eps);
  if (!momentum_buffer.empty()) {
    torch_private::_foreach_mul_(momentum_buffer, options.momentum);
    torch_private::_foreach_addcdiv_(momentum_buffer, grads, spread);
  }
  const Tensors direction =
      momentum_buffer.empty() ? torch_private::_foreach_div(grads, spread) : momentum_buffer;
  if (lr.defined()) {
    torch_private::_foreach_sub_(params, torch_private::_foreach_mul(direction, lr));
  } else {
    torch_private::_foreach_add_(params, direction, -options.lr);
  }
}

}  // namespace

void Bucket::Lists::add(const Operands& operands, const Entry& entry) {
  params.push_back(operands.param);
  grads.push_back(operands.grad);
  for (size_t slot = 0; slot < kStateSlots; ++slot) {
    if (operands.slots[slot].defined()) {
      slots[slot].push_back(operands.slots[slot]);
    }
  }
  if (entry.step.defined()) {
    steps.push_back(entry.step.tensor());
  }
}

Tensors Bucket::grads() const {
  Tensors found;
  for (const Entry* entry : entries_) {
    if (const at::Tensor& grad = entry->grad(); grad.defined()) {
      found.push_back(grad);
    }
  }
  return found;
}

void Bucket::run(const Group& group, const at::Tensor& found_inf) {
  const auto in_use = slots_in_use(rule_, group.options);
  const bool is_usual = std::ranges::all_of(entries_, [&](const Entry* entry) {
    const at::Tensor& param = entry->param.tensor();
    const auto lies_as_param = [&](const at::Tensor& other) {
      return !other.defined() || other.strides() == param.strides();
    };
    return entry->lies_alike && !entry->first_momentum && !entry->compensation.defined() &&
           param.grad().defined() && lies_as_param(param.grad()) &&
           std::ranges::all_of(entry->slots, lies_as_param, &Guarded::tensor);
  });
  if (is_usual) {
    if (!whole_ || whole_uses_ != in_use) {
      Lists& lists = whole_.emplace();
      whole_uses_ = in_use;
      for (const Entry* entry : entries_) {
        lists.add(Operands(*entry, in_use), *entry);
      }
    }
    whole_->grads = grads();
    launch(*whole_, group, found_inf, /*first_momentum=*/false);
    whole_->grads.clear();
  } else {
    run_apart(group, found_inf);
  }
}

void Bucket::run_apart(const Group& group, const at::Tensor& found_inf) {
  constexpr int64_t kElementsAtOnce = 1 << 24;
  const auto in_use = slots_in_use(rule_, group.options);
  for (auto next = entries_.begin(); next != entries_.end();) {
    std::array<Lists, 2> by_first_momentum;
    std::vector<Operands> all;
    for (int64_t elements = 0; next != entries_.end() && elements < kElementsAtOnce; ++next) {
      if (Entry& entry = **next; entry.grad().defined()) {
        Operands& operands = all.emplace_back(entry, in_use);
        if (entry.compensation.defined()) {
          operands.widen();
        }
        by_first_momentum[std::exchange(entry.first_momentum, false) ? 1 : 0].add(operands, entry);
        elements += operands.param.numel();
      }
    }
    launch(by_first_momentum[0], group, found_inf, /*first_momentum=*/false);
    launch(by_first_momentum[1], group, found_inf, /*first_momentum=*/true);
    for (const Operands& operands : all) {
      operands.write_back();
    }
  }
}

void Bucket::launch(const Lists& lists, const Group& group, const at::Tensor& found_inf,
                    bool first_momentum) const {
  const Tensors& params = lists.params;
  const auto& slots = lists.slots;
  const Tensors& steps = lists.steps;
  const Tensors& grads = lists.grads;
  if (params.empty()) {
    return;
  }
  const c10::DeviceGuard on_device(params[0].device());
  const auto here = [&](const at::Tensor& scalar) {
    return scalar.defined() ? scalar.to(params[0].device(), at::kFloat, true).reshape({}) : scalar;
  };
  const Options& with = group.options;
  const at::Tensor lr = here(group.lr);
  // A GradScaler adds up the flags of all devices, and the kernels skip only on exactly 1.
  const auto skip =
      found_inf.defined() ? std::optional(here(found_inf).clamp_max(1)) : std::nullopt;
  const bool maximize = with.maximize != 0;
  if (counts_steps(rule_)) {
    torch_private::_foreach_add_(steps, 1);
  }

  const auto fused = [&](const auto& rate) {
    if (rule_ == Rule::kSgd) {
      torch_private::_fused_sgd_(params, grads, slots[0], with.weight_decay, with.momentum, rate,
                                 with.dampening, with.nesterov != 0, maximize, first_momentum, {},
                                 skip);
    } else if (rule_ == Rule::kAdagrad) {
      torch_private::_fused_adagrad_(params, grads, slots[0], steps, rate, with.lr_decay,
                                     with.weight_decay, with.eps, maximize, {}, skip);
    } else if (with.decoupled_weight_decay != 0) {
      torch_private::_fused_adamw_(params, grads, slots[0], slots[1], slots[2], steps, rate,
                                   with.beta1, with.beta2, with.weight_decay, with.eps,
                                   with.amsgrad != 0, maximize, {}, skip);
    } else {
      torch_private::_fused_adam_(params, grads, slots[0], slots[1], slots[2], steps, rate,
                                  with.beta1, with.beta2, with.weight_decay, with.eps,
                                  with.amsgrad != 0, maximize, {}, skip);
    }
  };
  if (rule_ == Rule::kRmsprop) {
    rmsprop(params, grads, slots, with, lr);
    return;
  }
  if (lr.defined()) {
    fused(lr);
  } else {
    fused(with.lr);
  }
  if (skip && counts_steps(rule_)) {
    torch_private::_foreach_sub_(steps, Tensors(steps.size(), *skip));
  }
  // The fused kernels do not bump the tensors' versions.
  for (const Tensors* written : {&params, &slots[0], &slots[1], &slots[2]}) {
    for (const at::Tensor& tensor : *written) {
      note_write(tensor);
    }
  }
}

}  // namespace crosslane::optimizer
