#include "pipeline/segment.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "core/random_scope.h"

namespace crosslane::pipeline {
namespace {

thread_local Phase phase_of_thread = Phase::kPlain;

/// A new handle on the same memory and count of writes.
at::Tensor without_history(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() ? at::Tensor(tensor.tensor_data()) : tensor;
}

Tensors copies_where(const Tensors& tensors, const std::vector<bool>& copied) {
  Tensors result = tensors;
  for (size_t index = 0; index < result.size(); ++index) {
    if (copied[index] && result[index].defined()) {
      result[index] = result[index].clone();
    }
  }
  return result;
}

std::vector<uint32_t> versions_of(const Tensors& tensors) {
  return c10::fmap(tensors,
                   [](const at::Tensor& one) { return one.defined() ? version_of(one) : 0; });
}

}  // namespace

Phase current_phase() {
  return phase_of_thread;
}

Detached Detached::of(at::TensorList tensors) {
  const bool grad_mode = at::GradMode::is_enabled();
  return {c10::fmap(tensors, without_history), c10::fmap(tensors, [&](const at::Tensor& one) {
            return grad_mode && one.defined() && one.requires_grad();
          })};
}

Detached Segment::run(Tensors inputs, Phase phase) {
  for (at::Tensor& input : inputs) {
    if (input.defined() && !input.is_inference()) {
      input = input.tensor_data();  // Other readers hold the same handle.
    }
  }
  const std::vector<uint32_t> versions = versions_of(inputs);
  const Phase enclosing = phase_of_thread;
  // A cached cast would be a node that belongs to two micro-batches.
  const bool cached_casts = at::autocast::is_autocast_cache_enabled();
  const auto restore = c10::make_scope_exit([&] {
    phase_of_thread = enclosing;
    at::autocast::set_autocast_cache_enabled(cached_casts);
  });
  phase_of_thread = phase == Phase::kPlain ? enclosing : phase;
  at::autocast::set_autocast_cache_enabled(false);

  const RandomScope numbers(seed_);
  CutGraph& graph = graph_.emplace(inputs, inputs_.needs_grad);
  const Tensors outputs = function_(inputs);
  graph.close(outputs);

  has_drawn_ = numbers.has_drawn();
  const std::vector<uint32_t> after = versions_of(inputs);
  overwritten_.resize(inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    overwritten_[index] = after[index] != versions[index];
  }
  aliased_inputs_ = c10::fmap(outputs, [&](const at::Tensor& output) -> std::optional<size_t> {
    const auto found = std::ranges::find_if(inputs, [&](const at::Tensor& input) {
      return output.defined() && output.has_storage() && input.defined() && input.has_storage() &&
             input.is_alias_of(output);
    });
    return found == inputs.end() ? std::nullopt : std::optional<size_t>(found - inputs.begin());
  });
  return Detached::of(outputs);
}

Detached Segment::forward(Detached inputs, BufferWatch* buffers, Sinks* sinks) {
  inputs_.needs_grad = std::move(inputs.needs_grad);
  Detached outputs;
  if (buffers == nullptr) {
    outputs = run(std::move(inputs.tensors), Phase::kPlain);
  } else {
    inputs_.tensors = std::move(inputs.tensors);
    input_versions_ = versions_of(inputs_.tensors);
    buffers->before_forward();
    // With grad on, so that it runs the same kernels as the second time, and shows its edges. On
    // copies, as it may write to them.
    outputs = run(copies_where(inputs_.tensors, std::vector(inputs_.tensors.size(), true)),
                  Phase::kCheckpointing);
    buffers_ = buffers->after_forward();
  }
  if (sinks != nullptr && graph_) {
    graph_->note_outside_edges(*sinks);
  }
  if (buffers != nullptr) {
    graph_.reset();
  }
  return outputs;
}

Tensors Segment::backward(const Tensors& grads, Sinks& sinks, bool keep_graph) {
  if (std::ranges::none_of(grads, &at::Tensor::defined)) {
    return Tensors(inputs_.needs_grad.size());
  }
  std::optional<BufferSnapshot::Rewind> rewound;
  if (buffers_) {
    TORCH_CHECK(versions_of(inputs_.tensors) == input_versions_,
                "crosslane.checkpoint: an input was modified in place after the forward pass, so "
                "it cannot be recomputed; write to a clone");
    rewound.emplace(*buffers_);
    const at::ThreadLocalStateGuard as_in_forward(*modes_);
    run(copies_where(inputs_.tensors, overwritten_), Phase::kRecomputing);
  }
  TORCH_INTERNAL_ASSERT(graph_.has_value());
  // torch.utils.checkpoint would rewind the default generator, which forward did not draw from.
  std::optional<RandomScope> refuses_draws;
  if (has_drawn_) {
    refuses_draws.emplace(seed_);
  }
  Tensors input_grads = graph_->backward(grads, sinks, keep_graph);
  if (buffers_ || !keep_graph) {
    graph_.reset();
  }
  return input_grads;
}

}  // namespace crosslane::pipeline
