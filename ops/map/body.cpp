#include "map/body.h"

#include <c10/util/ScopeExit.h>

#include "core/dispatch.h"
#include "graph/interpreter.h"
#include "map/engine.h"
#include "map/plan.h"
#include "map/trace.h"

namespace crosslane::mapping {
namespace {

thread_local bool choosing_chunks = false;

/// A replay draws the same numbers only if its nested maps cut the same chunks in both passes.
std::optional<int64_t> steady_chunk_size(const std::shared_ptr<const graph::Program>& program,
                                         at::TensorList xs, at::TensorList args) {
  if (!program->draws_random_numbers || choosing_chunks || is_traced()) {
    return std::nullopt;
  }
  choosing_chunks = true;
  const auto done = c10::make_scope_exit([] { choosing_chunks = false; });
  const c10::SymInt slices = count_slices(ProgramBody(program, {}), xs, std::nullopt);
  const Plan plan = steady_plan(program, xs, args);
  return plan.chunk_size(slices, xs[0].device(), std::nullopt).max(1).expect_int();
}

Tensors run_nested(const std::shared_ptr<const graph::Program>& program, at::TensorList xs,
                   at::TensorList args, std::optional<int64_t> chunk_size) {
  check_inputs(*program, xs, args);
  ProgramBody body(program, args);
  return run_map(body, xs, chunk_size ? chunk_size : steady_chunk_size(program, xs, args));
}

}  // namespace

std::optional<std::string> Body::recoverable(const std::exception& error) const {
  // Python still holds such an error as pending, as when a checkpoint's hook ends a recompute.
  const bool pending = std::string_view(typeid(error).name()).ends_with("python_error");
  if (pending || dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return std::nullopt;
  }
  const auto* ours = dynamic_cast<const c10::Error*>(&error);
  const std::string message = ours != nullptr ? ours->what_without_backtrace() : error.what();
  return message.substr(0, message.find('\n'));
}

Tensors ProgramBody::run(at::TensorList slices) {
  return graph::interpret(*program_, slices, args_, &run_nested);
}

c10::SymInt count_slices(const Body& body, at::TensorList xs, std::optional<int64_t> chunk_size) {
  TORCH_CHECK_VALUE(!xs.empty(), "crosslane.map: xs has no tensors; pass at least one to map over");
  TORCH_CHECK_VALUE(chunk_size.value_or(1) >= 1, "crosslane.map: chunk_size is ",
                    chunk_size.value_or(1), "; it must be at least 1, or None");
  for (size_t index = 0; index < xs.size(); ++index) {
    TORCH_CHECK_TYPE(xs[index].defined(), "crosslane.map: ", body.slice_name(index),
                     " is not a tensor; pass what is not mapped in args");
    TORCH_CHECK_VALUE(xs[index].dim() > 0, "crosslane.map: ", body.slice_name(index),
                      " is 0-dim, and so has no leading dimension to map over; pass it in args");
    TORCH_CHECK_VALUE(xs[index].sym_size(0) == xs[0].sym_size(0),
                      "crosslane.map: ", body.slice_name(index), " has ", xs[index].sym_size(0),
                      " slices but ", body.slice_name(0), " has ", xs[0].sym_size(0),
                      "; every tensor in xs needs the same leading size");
  }
  return xs[0].sym_size(0);
}

Tensors narrow_all(at::TensorList xs, int64_t start, int64_t length) {
  return c10::fmap(xs, [&](const at::Tensor& x) { return x.narrow(0, start, length); });
}

}  // namespace crosslane::mapping
