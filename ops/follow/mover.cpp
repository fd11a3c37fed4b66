#include "follow/mover.h"

#include <c10/util/ScopeExit.h>

#include "core/dispatch.h"
#include "core/write_counts.h"
#include "follow/without_values.h"

namespace crosslane::follow {

Tensors Mover::enter(size_t stage, const Tensors& arguments) {
  TORCH_CHECK_VALUE(
      stage < layout_.lanes().size() && std::ranges::all_of(arguments, &at::Tensor::defined),
      "crosslane.Pipeline: a module's stage has no lane, or one of its tensors is None");
  if (is_busy_ || is_traced()) {
    return arguments;
  }
  is_busy_ = true;
  const auto done = c10::make_scope_exit([&] { is_busy_ = false; });
  const c10::Device device = prepare_module(stage, arguments);
  return c10::fmap(arguments, [&](const at::Tensor& argument) {
    const bool stays = argument.is_cpu() && stage > 0 && !layout_.has_host_lane();
    return stays || layout_.find(argument) != nullptr ? argument : local(argument, device);
  });
}

void Mover::begin_graph(size_t id, const Tensors& inputs, const Tensors& written) {
  TORCH_CHECK_VALUE(std::ranges::all_of(inputs, &at::Tensor::defined) &&
                        std::ranges::all_of(written, &at::Tensor::defined),
                    "crosslane.Pipeline: a tensor of a compiled graph is None");
  if (!is_busy_) {
    is_busy_ = true;
    const auto done = c10::make_scope_exit([&] { is_busy_ = false; });
    note_graph(id, inputs, written);
  }
  is_in_graph_ = true;
}

void Mover::see(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  if (is_busy_ || !is_active() || (!layout_.is_fake() && is_without_values(op, stack))) {
    pass_on(Role::kRewriter, op, keys, stack);
    return;
  }
  is_busy_ = true;
  const auto done = c10::make_scope_exit([&] { is_busy_ = false; });
  // The key is also that of map's observer.
  const torch_private::ExcludeDispatchKeyGuard unboxed(innermost(Role::kCalls) == nullptr
                                                           ? c10::DispatchKeySet(kObserverKey)
                                                           : c10::DispatchKeySet());
  OpCall call(op, keys, stack);
  if (const std::optional<c10::Device> device = prepare(call)) {
    move_arguments(call, *device);
  }
  c10::SmallVector<const void*, 2> written;
  if (call.facts.written != 0 && !copies_.empty()) {
    call.for_each_tensor([&](const at::Tensor& tensor, uint64_t bit) {
      if ((call.facts.written & bit) != 0) {
        written.push_back(torch_private::storage_id_of(tensor));
      }
    });
  }
  execute(call);
  for (const void* storage_id : written) {
    note_write_to(storage_id);
  }
}

void Mover::run(OpCall& call) {
  if (call.has_moved) {
    call.op.callBoxed(call.stack);
  } else {
    pass_on(Role::kRewriter, call.op, call.keys, call.stack);
  }
}

void Mover::move_arguments(OpCall& call, c10::Device device) {
  const OpFacts& facts = call.facts;
  const std::span<c10::IValue> arguments = call.arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Device wanted = (facts.on_host & bit_of(index)) != 0 ? c10::kCPU : device;
    map_tensors(arguments[index], [&](const at::Tensor& tensor) {
      if (!tensor.defined()) {
        return tensor;
      }
      const bool may_stay_on_host =
          (facts.crosses_devices && !layout_.has_host_lane()) ||
          (facts.is_pointwise && tensor.dim() == 0 && (facts.written & bit_of(index)) == 0);
      const bool stays = tensor.is_cpu() && may_stay_on_host && layout_.find(tensor) == nullptr;
      at::Tensor moved = local(tensor, stays ? c10::kCPU : wanted);
      call.has_moved |= !moved.is_same(tensor);
      return moved;
    });
  }
}

at::Tensor Mover::local(const at::Tensor& given, c10::Device device) {
  at::Tensor tensor = stand_in_for(given);
  if (tensor.device() == device || tensor.is_meta()) {
    return tensor;
  }
  for (const Copy& known : copies_) {
    if (known.original.is_same(tensor) && known.copy.device() == device &&
        known.version == version_of(tensor) && known.original_edge == edge_to(tensor) &&
        known.copy.requires_grad() == tensor.requires_grad()) {
      return known.copy;
    }
  }
  at::Tensor copy = copy_to(tensor, device);
  copies_.push_back({tensor, copy, version_of(tensor), edge_to(tensor), edge_to(copy)});
  return copy;
}

void Mover::note_write_to(const void* storage_id) {
  for (Copy& known : copies_) {
    if (storage_id == torch_private::storage_id_of(known.original)) {
      known.version = UINT32_MAX;  // A write through `.data` is not counted.
    } else if (storage_id != nullptr && storage_id == torch_private::storage_id_of(known.copy)) {
      wrote_to(known);
    }
  }
}

void Mover::drop_unused_copies() {
  std::erase_if(copies_, [](const Copy& known) {
    return !known.is_written &&
           (!known.copy.has_storage() || (torch_private::is_tensor_stealable(known.copy) &&
                                          torch_private::has_one_holder(known.copy.storage())));
  });
}

}  // namespace crosslane::follow
