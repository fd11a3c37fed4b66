#include "pipeline/step.h"

#include <ATen/ATen.h>

#include "core/dispatch.h"
#include "pipeline/channelled.h"
#include "stage/cast_cache.h"

namespace crosslane::pipeline {

Step::Step(std::shared_ptr<Stages> stages, std::vector<Lane> stage_lanes,
           const std::vector<Bundles>& inputs, ForwardThreads& threads)
    : stages_(std::move(stages)),
      context_(*stages_, std::move(stage_lanes), threads),
      read_only_(*stages_, /*run_side_by_side=*/inputs.size() > 1),
      gradients_(*stages_, context_.lanes, inputs.size()),
      forward_ops_(context_.lanes.size()) {
  TORCH_CHECK_VALUE(
      !inputs.empty() && stages_->buffers.size() == context_.lanes.size() &&
          stages_->parameters.size() == context_.lanes.size(),
      "crosslane.Pipeline: a step needs a micro-batch, and parameters and buffers for each stage");
  stages_->recomputed.assign(context_.lanes.size(), {});
  for (size_t stage = 0; context_.several_streams && stage < context_.lanes.size(); ++stage) {
    for (const auto& [name, buffer] : stages_->buffers[stage]) {
      if (buffer.defined()) {
        std::ranges::move(storages_of(buffer), std::back_inserter(buffer_memory_));
      }
    }
  }
  batch_.reserve(inputs.size());
  for (const Bundles& channels : inputs) {
    std::vector<size_t> sizes;
    const Tensors given = flatten(channels, sizes);
    TORCH_CHECK(!has_tangent(given), "crosslane.Pipeline: it does not support forward-mode AD; ",
                "use the plain model there");
    inputs_.insert(inputs_.end(), given.begin(), given.end());
    batch_.push_back(stages_->follow
                         ? stages_->follow(context_, channels)
                         : std::make_unique<Channelled>(context_, batch_.size(), channels));
  }
}

bool Step::try_backward_early() {
  if (stages_->habit && at::GradMode::is_enabled()) {
    runs_ahead_ = early_.emplace(stages_->habit, micro_batches()).is_ahead();
  }
  return runs_ahead_;
}

void Step::begin_pass(const schedule::TaskGraph& graph) {
  context_.recomputes.assign(graph.micro_batches, runs_ahead_);
  for (size_t index = 0; index < graph.recomputed.size(); ++index) {
    if (graph.recomputed[index]) {
      context_.recomputes[index % graph.micro_batches] = true;
    }
  }
  stages_->begin_run();
}

size_t Step::run(const schedule::Task& task, const schedule::TaskGraph& graph, bool keep_graph) {
  if (task.kind == schedule::Kind::kForward) {
    const size_t ops =
        forward(task.stage, task.micro_batch, graph.recomputes(task.stage, task.micro_batch));
    gradients_.finish_task(task.stage);
    return forward_ops_[task.stage] = ops;
  }
  // Such a backward pass, as of compiled code, wants the GIL about as often as its forward one.
  const auto& pass = batch_[task.micro_batch]->passes[task.stage];
  const bool runs_python =
      pass && (task.kind == schedule::Kind::kRecompute ? pass->runs_twice() : pass->runs_python());
  try {
    run_backward(task, graph.splits_backward, keep_graph);
  } catch (const std::exception&) {
    if (!runs_ahead_ || !early_) {
      throw;
    }
    early_->give_up();  // It comes again if this backward pass is ever asked for.
  }
  return runs_python ? forward_ops_[task.stage] : 0;
}

void Step::run_backward(const schedule::Task& task, bool split, bool keep_graph) {
  const auto [kind, stage, micro_batch] = task;
  if (kind == schedule::Kind::kRecompute) {
    if (const auto& pass = batch_[micro_batch]->passes[stage]; pass && runs_ahead_ == is_ahead()) {
      pass->recompute();
    }
  } else if (kind != schedule::Kind::kWeightGradient) {
    backward(stage, micro_batch, keep_graph, split);
  }
  if (schedule::ends_backward(kind)) {
    finish_backward(stage, micro_batch, keep_graph, split);
  } else {
    gradients_.finish_task(stage);
  }
}

size_t Step::forward(size_t stage, size_t micro_batch, bool recomputes) {
  MicroBatch& own = *batch_[micro_batch];
  const auto recompute =
      recomputes || runs_ahead_ ? std::optional(recompute_for(stage, recomputes)) : std::nullopt;
  const bool is_weightless = loss_ && loss_->weights().is_known_zero(micro_batch, false);
  const size_t ops = own.forward(stage, {recompute ? &*recompute : nullptr,
                                         loss_ ? nullptr : &gradients_.of(stage), !is_weightless});
  read_only_.check();
  if (stage + 1 < context_.lanes.size()) {
    return ops;
  }
  if (loss_) {
    own.send_gradients(caller_as_reader(),
                       {loss_->add(own.take_outputs(), micro_batch, at::GradMode::is_enabled())});
  } else if (const auto grads = early_ ? early_->add(micro_batch, own.seed()) : std::nullopt) {
    own.send_gradients(caller_as_reader(), *grads);
  }
  return ops;
}

void Step::note_edges() {
  for (size_t stage = 0; stage < context_.lanes.size(); ++stage) {
    const LaneGuard on_its_lane(context_.lanes[stage]);
    for (const auto& micro_batch : batch_) {
      if (const auto& pass = micro_batch->passes[stage]) {
        if (stages_->follow) {
          pass->graph().own_nodes(&gradients_.of(stage));
        }
        with_inner_passes(stage, *pass, [] {});
      }
    }
  }
}

StagePass::Recompute Step::recompute_for(size_t stage, bool recomputes) {
  const double planned = stages_->kept_shares.empty() ? 0 : stages_->kept_shares[stage];
  std::optional<tape::Report>& report = stages_->recomputed[stage].report;
  return {
      c10::fmap(stages_->buffers[stage], [](const auto& one) { return one.second; }),
      [this](auto& eviction, const auto& nodes) { stages_->evict_from_python(eviction, nodes); },
      report || !recomputes ? nullptr : &report.emplace(), stages_->parameters[stage],
      recomputes ? planned : 1};
}

void Step::with_inner_passes(size_t stage, const StagePass& pass,
                             c10::function_ref<void()> action) {
  if (!pass.is_reentrant()) {
    action();
    return;
  }
  const auto lock = context_.shared.lock_to_divert(stage);
  std::shared_lock together(inner_passes_, std::defer_lock);
  std::unique_lock alone(inner_passes_, std::defer_lock);
  pass.borrowed().empty() ? together.lock() : alone.lock();
  // A cached cast leads to wherever gradients went when it was made.
  const CastCacheScope casts(context_.caches_casts[stage]);
  const InnerPassesIntoSums inner(stages_->parameters[stage], gradients_.of(stage));
  const InnerPassesIntoSums borrowed(pass.borrowed(), gradients_.of(stage));
  action();
}

void Step::backward(size_t stage, size_t micro_batch, bool keep_graph, bool split) {
  const auto number = static_cast<int64_t>(stage);
  MicroBatch& own = *batch_[micro_batch];
  if (const auto& pass = batch_[micro_batch]->passes[stage]) {
    const at::Tensor is_weightless = ignore_if_weightless(stage, micro_batch);
    Tensors grads = own.receive_gradients(number);
    if (std::ranges::any_of(grads, &at::Tensor::defined)) {
      pass->recompute();  // It may take the other lock.
    }
    with_inner_passes(stage, *pass, [&] {
      own.in_backward(
          stage, [&] { grads = pass->backward(grads, gradients_.of(stage), keep_graph, split); });
    });
    // An earlier stage may write to its gradient, which a sum or a second half here may still need.
    unshare(grads);
    for (at::Tensor& grad : grads) {
      grad = zeroed_if(is_weightless, grad);
    }
    own.send_gradients(number, grads);
  }
  if (!keep_graph) {
    own.release(stage);
  }
}

void Step::finish_backward(size_t stage, size_t micro_batch, bool keep_graph, bool split) {
  if (auto& pass = batch_[micro_batch]->passes[stage]) {
    if (split) {
      ignore_if_weightless(stage, micro_batch);
      with_inner_passes(stage, *pass, [&] {
        batch_[micro_batch]->in_backward(
            stage, [&] { pass->finish_backward(gradients_.of(stage), keep_graph); });
      });
    }
    context_.seeds.note_draw(pass->has_drawn_in_backward());
    if (!keep_graph) {
      pass.reset();
    }
  }
  gradients_.finish_micro_batch(stage, /*may_report=*/!runs_ahead_);
}

/// Where only the device knows that a micro-batch has no weight, its gradients are zeroed there.
at::Tensor Step::ignore_if_weightless(size_t stage, size_t micro_batch) {
  at::Tensor is_weightless =
      loss_ ? loss_->weights().is_zero(micro_batch, context_.lanes[stage].device()) : at::Tensor();
  gradients_.of(stage).ignore_if(is_weightless);
  return is_weightless;
}

void Step::end_pass(bool has_failed) {
  if (has_failed) {
    batch_.clear();
    gradients_.discard();
  }
  runs_ahead_ = false;
  context_.seeds.end_pass();
  if (!loss_ && !std::exchange(has_ended_forward_, true)) {
    note_edges();
  }
  read_only_.release();
  buffer_memory_.clear();
  for (const auto& micro_batch : batch_) {
    micro_batch->end_pass();
  }
}

Detached Step::take_outputs(size_t micro_batch) {
  return batch_[micro_batch]->take_outputs();
}

at::Tensor Step::mean_loss() const {
  TORCH_INTERNAL_ASSERT(loss_.has_value());
  return loss_->value();
}

/// The caller may have put a hook on an activation since the call.
bool Step::has_pure_backward() const {
  const auto is_hooked = [](Node* node) { return torch_private::has_hooks(*node); };
  return std::ranges::all_of(batch_, [&](const auto& micro_batch) {
    return std::ranges::all_of(micro_batch->passes, [&](const auto& pass) {
      return !pass || (pass->has_pure_backward() &&
                       std::ranges::none_of(pass->graph().own_nodes(nullptr), is_hooked));
    });
  });
}

void Step::send_output_gradients(const Bundles& grads) {
  TORCH_CHECK(!std::exchange(is_in_backward_, true),
              "crosslane.Pipeline: an earlier backward pass through this output failed halfway; "
              "run the forward pass again");
  if (early_ && !has_pure_backward()) {
    early_->give_up();
  } else if (early_ && early_->answers(grads)) {
    return;
  }
  gradients_.start_again();
  for (size_t micro_batch = 0; micro_batch < grads.size(); ++micro_batch) {
    batch_[micro_batch]->send_gradients(caller_as_reader(), grads[micro_batch]);
  }
}

edge_list Step::edges() {
  edge_list all;
  for (const auto& micro_batch : batch_) {
    std::ranges::move(micro_batch->input_edges(), std::back_inserter(all));
  }
  gradients_.list_edges(all);
  return all;
}

Tensors Step::take_gradients() {
  Tensors all;
  for (const auto& micro_batch : batch_) {
    std::ranges::move(micro_batch->receive_gradients(Channel::kCaller), std::back_inserter(all));
  }
  gradients_.take(all);
  if (early_ && early_->is_ahead()) {
    early_->scale(all);
  }
  is_in_backward_ = false;
  return all;
}

void Step::record_versions(LeafVersions& versions) {
  for (const at::Tensor& input : std::exchange(inputs_, {})) {
    versions.watch(input);
  }
  for (const Tensors& parameters : stages_->parameters) {
    for (const at::Tensor& parameter : parameters) {
      versions.watch(parameter);
    }
  }
}

}  // namespace crosslane::pipeline
