// The two ways in which the device borrows a CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace crosslane::sim {

// For an op that computes: runs it on CPU twins of its arguments, and records what it touches.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// For an op that only handles metadata or calls other ops: hands the device's own tensors to the
// CPU kernel, which is the same code on every backend.
void run_unchanged(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack);

}  // namespace crosslane::sim
