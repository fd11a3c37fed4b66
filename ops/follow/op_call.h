// An op as a model calls it, before autograd and before composite ops are taken apart.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "core/costs.h"
#include "stage/edges.h"

namespace crosslane::follow {

/// What the schema tells. The masks have a bit for each argument.
struct OpFacts {
  explicit OpFacts(const c10::OperatorHandle& op);

  /// Without the namespace, for an op of ATen.
  std::string_view name;
  size_t hash;
  bool is_view;
  bool is_pointwise;
  /// It copies between devices itself.
  bool crosses_devices;
  /// With `training` or `use_input_stats`, it writes to statistics without saying so.
  bool keeps_statistics;
  uint64_t written = 0;
  /// What must be on the CPU, such as the lengths of sequences.
  uint64_t on_host = 0;
  /// What gives only a dtype or a shape, and no values.
  uint64_t templates = 0;
  /// What may be a number that weighs a term.
  uint64_t factors = 0;
};

class OpCall {
 public:
  OpCall(const c10::OperatorHandle& called, c10::DispatchKeySet dispatch_keys,
         torch::jit::Stack& values);

  /// Until the op has run.
  std::span<c10::IValue> arguments() const { return std::span(stack).subspan(first_); }
  /// Null if the op has no such argument.
  c10::IValue* argument(std::string_view name) const;
  /// Whether it has such an argument, which is true.
  bool is_set(std::string_view name) const;
  /// Once it has run.
  Tensors results() const;

  /// Visits each tensor that is no Python number, with its argument's bit in the masks.
  void for_each_tensor(c10::function_ref<void(const at::Tensor&, uint64_t bit)> visit) const;

  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  OpFacts facts;
  /// Whether the keys no longer fit the arguments.
  bool has_moved = false;

 private:
  size_t first_;
};

inline uint64_t bit_of(size_t argument) {
  return uint64_t{1} << std::min<size_t>(argument, 63);
}

/// Replaces each tensor in the value that is no Python number. A list is made anew, as it may be
/// the caller's.
void map_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> function);

}  // namespace crosslane::follow
