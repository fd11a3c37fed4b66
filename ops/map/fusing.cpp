#include "map/fusing.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>

#include "core/dispatch.h"

namespace crosslane::mapping {
namespace {

/// Nothing if there is no Python.
std::optional<c10::IValue> ask_python(const char* name, torch::jit::Stack stack = {}) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return std::nullopt;
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  return std::move(stack[0]);
}

bool has_fixed_sizes(const at::Tensor& tensor, size_t first_dim) {
  return std::ranges::all_of(tensor.sym_sizes().slice(first_dim), [](const c10::SymInt& size) {
    return size.maybe_as_int().has_value();
  });
}

Tensors run_compiled(std::string_view body, at::TensorList xs, at::TensorList args,
                     at::TensorList grads, const std::vector<bool>& wanted) {
  Tensors given;
  std::vector<int64_t> outputs;
  std::vector<int64_t> inputs;
  for (int64_t index = 0; index < std::ssize(grads); ++index) {
    if (grads[index].defined()) {
      given.push_back(grads[index].contiguous());
      outputs.push_back(index);
    }
  }
  for (int64_t index = 0; index < std::ssize(wanted); ++index) {
    if (wanted[index]) {
      inputs.push_back(index);
    }
  }
  const auto answer = ask_python("crosslane::_run_chunk", {body, xs, args, given, outputs, inputs});
  TORCH_CHECK(answer, "crosslane.map: this graph was compiled to run in Python; export it instead");
  Tensors results = answer->toTensorVector();
  if (grads.empty()) {
    return results;
  }
  Tensors found(wanted.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    found[inputs[index]] = std::move(results.at(index));
  }
  return found;
}

}  // namespace

bool is_compiling() {
  // Only Python can tell which of the two is functionalizing.
  return mode_is_active(ModeKey::FUNCTIONAL) &&
         !ask_python("crosslane::_is_exporting").value_or(false).toBool();
}

bool should_fuse(const StoredCall& call, const Strategy& strategy) {
  // Each other shape would be compiled again, and a compiler draws other random numbers.
  return strategy.vectorised && !call.program->draws_random_numbers &&
         std::ranges::none_of(call.program->nodes,
                              [](const auto& node) { return node.body != nullptr; }) &&
         std::ranges::all_of(call.xs, [](const auto& x) { return has_fixed_sizes(x, 1); }) &&
         std::ranges::all_of(call.args, [](const auto& arg) { return has_fixed_sizes(arg, 0); }) &&
         ask_python("crosslane::_is_inductor_compiling").value_or(false).toBool();
}

Replay fused_replay(const StoredCall& call, std::string_view body) {
  // Most of a chunk's tensors are never made. The CPU's chunks are small, so their calls count.
  const int64_t fused_chunks = call.xs[0].is_cpu() ? 12 : 6;
  Replay replay = call.replay(std::nullopt);
  if (!call.chunk_size) {
    replay.chunk_size =
        std::min(replay.chunk_size * fused_chunks, std::max<int64_t>(call.xs[0].size(0) / 4, 1));
    // Few sizes, as each is compiled.
    replay.chunk_size =
        static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(replay.chunk_size)));
  }
  if (replay.strategy.vectorised && replay.chunk_size < call.xs[0].size(0)) {
    replay.compiled = std::bind_front(run_compiled, body);
  }
  return replay;
}

}  // namespace crosslane::mapping
