#include "pipeline/runner.h"

#include <ATen/ATen.h>

#include "core/dispatch.h"
#include "pipeline/execution.h"
#include "pipeline/placement.h"
#include "pipeline/step.h"
#include "pipeline/stream_warning.h"
#include "schedule/check.h"
#include "schedule/order.h"
#include "schedule/table.h"
#include "stage/cast_cache.h"

namespace crosslane::pipeline {

using schedule::Passes;

Runner::Runner(size_t stages, const std::optional<std::vector<Lane>>& devices,
               schedule::Policy policy)
    : stage_lanes_(choose_lanes(stages, devices)),
      lanes_(distinct(stage_lanes_)),
      policy_(policy),
      threads_(lanes_) {}

schedule::Policy Runner::policy_for(const Stages& stages) const {
  schedule::Policy policy = stages.policy.value_or(policy_);
  policy.one_forward_at_a_time = stages.one_forward_at_a_time;
  if (!at::GradMode::is_enabled()) {
    policy.recompute = schedule::Recompute::kNever;
  }
  return policy;
}

const schedule::Schedule& Runner::schedule_for(Passes passes, size_t micro_batches,
                                               const schedule::Policy& policy) {
  const std::scoped_lock lock(schedules_mutex_);
  const std::tuple key(passes, micro_batches, policy);
  if (const auto known = schedules_.find(key); known != schedules_.end()) {
    return known->second;
  }
  const schedule::Placement placement = placement_of(stage_lanes_);
  schedule::Schedule made =
      schedule::order(placement, micro_batches, passes, policy, schedule::usual_limits(placement));
  const std::string fault = schedule::check(made).fault;
  TORCH_INTERNAL_ASSERT(fault.empty(), "crosslane.Pipeline: in the schedule, ", fault);
  return schedules_.emplace(key, std::move(made)).first->second;
}

std::string Runner::table(size_t micro_batches) {
  return schedule::to_table(schedule_for(Passes::kBoth, micro_batches, policy_),
                            c10::fmap(lanes_, [](const Lane& lane) { return lane.name(); }));
}

void Runner::check_may_run() const {
  TORCH_CHECK(functorch::depth() == 0 && !is_traced(),
              "crosslane.Pipeline: it cannot run under torch.func or a tracer, which follow one "
              "thread; use the plain model there");
  for (const Lane& lane : lanes_) {
    TORCH_CHECK(!is_capturing(current_stream(lane.device())) && !is_capturing(lane.stream()),
                "crosslane.Pipeline: a graph is being captured on ", lane.device(), ", and cannot ",
                "follow a step onto the lanes' threads and streams; call the pipeline outside the ",
                "capture, or capture the plain model");
  }
}

void Runner::run(Step& step, const schedule::Schedule& schedule, bool keep_graph) {
  // The optimizer wrote the parameters on the caller's streams, and will write them there again.
  for (const Lane& lane : lanes_) {
    StreamMark(current_stream(lane.device())).block(lane.stream());
  }
  Stages& stages = step.stages();
  step.begin_pass(schedule.graph);
  Execution execution(schedule, lanes_, stages);
  {
    const bool caches_casts = step.caches_casts();
    const CastCacheScope casts(caches_casts);
    // A stage may run a backward pass of its own, as a reentrant checkpoint does.
    const StreamMismatchIsMeant quiet(step.has_several_streams());
    const auto work = [&](const schedule::Task& task) {
      return step.run(task, schedule.graph, keep_graph);
    };
    threads_.run(
        [&](size_t lane) {
          const AutocastNesting keeps_casts(caches_casts);
          execution.attempt([&] { stages.host_lane([&] { execution.walk(lane, work); }); });
        },
        [&] { return execution.attempt([&] { stages.poll(); }); });
  }
  // All of the caller's streams wait, as autograd orders a gradient on any device after just one.
  for (const Lane& lane : lanes_) {
    StreamMark done(lane.stream());
    for (const Lane& other : lanes_) {
      done.block(current_stream(other.device()));
    }
  }
  step.end_pass(execution.has_failed());
  execution.rethrow();
}

Bundles Runner::forward(std::shared_ptr<Stages> stages, const std::vector<Bundles>& inputs) {
  check_may_run();
  const auto step =
      std::make_shared<Step>(std::move(stages), stage_lanes_, inputs, forward_threads_);
  const bool is_ahead = step->stages().has_run_both_passes = step->try_backward_early();
  run(*step,
      schedule_for(is_ahead ? Passes::kBoth : Passes::kForward, inputs.size(),
                   policy_for(step->stages())),
      /*keep_graph=*/is_ahead);

  Detached all;
  std::vector<size_t> counts;
  for (size_t micro_batch = 0; micro_batch < inputs.size(); ++micro_batch) {
    const Detached outputs = step->take_outputs(micro_batch);
    counts.push_back(outputs.tensors.size());
    for (size_t index = 0; index < outputs.tensors.size(); ++index) {
      const bool needs_grad = outputs.needs_grad[index];
      all.tensors.push_back(needs_grad ? at::Tensor(outputs.tensors[index].tensor_data())
                                       : outputs.tensors[index]);
      all.needs_grad.push_back(needs_grad);
    }
  }
  if (std::ranges::find(all.needs_grad, true) != all.needs_grad.end()) {
    attach_backward_pass(step, all.tensors, all.needs_grad, counts);
  }
  return split_by(all.tensors, counts);
}

void Runner::attach_backward_pass(const std::shared_ptr<Step>& step, Tensors& outputs,
                                  const std::vector<bool>& needs_grad,
                                  const std::vector<size_t>& counts) {
  edge_list edges = step->edges();
  const auto versions = std::make_shared<LeafVersions>(edges);
  step->record_versions(*versions);
  // The engine runs a node on the thread of its gradients' device. So the one that waits for the
  // lanes gets a phony on the CPU, and runs on the caller's thread, which sees Ctrl-C.
  Tensors phony{at::empty({0}, at::kFloat)};
  attach_backward(
      "crosslane.Pipeline", phony, {true}, std::move(edges),
      [self = shared_from_this(), step, versions, policy = policy_for(step->stages())](
          const Tensors& /*phony*/, bool keep_graph) {
        self->check_may_run();
        if (!step->is_ahead()) {
          self->run(*step, self->schedule_for(Passes::kBackward, step->micro_batches(), policy),
                    keep_graph && !step->stages().has_one_backward);
        }
        Tensors found = step->take_gradients();
        versions->check_same_edges(found.size());
        if (step->has_several_streams()) {
          StreamMismatchIsMeant::until_backward_ends();
        }
        return found;
      });
  attach_backward("crosslane.Pipeline", outputs, needs_grad, {edge_to(phony[0])},
                  [step, counts, versions](const Tensors& grads, bool /*keep_graph*/) {
                    versions->check_unchanged();
                    step->send_output_gradients(split_by(grads, counts));
                    return Tensors{at::empty({0}, at::kFloat)};
                  });
}

at::Tensor Runner::train_step(std::shared_ptr<Stages> stages, const std::vector<Bundles>& inputs,
                              const at::Tensor& weights, const at::Tensor& scale) {
  TORCH_CHECK_TYPE(weights.defined(), "crosslane.Pipeline: the tensor of weights is None");
  TORCH_CHECK_VALUE(
      weights.dim() == 1 && !weights.is_meta() && std::cmp_equal(weights.numel(), inputs.size()),
      "crosslane.Pipeline: got ", weights.numel(), " weights for ", inputs.size(),
      " micro-batches");
  check_may_run();
  Step step(std::move(stages), stage_lanes_, inputs, forward_threads_);
  weight_checks_.check_earlier();
  LossWeights shares(weights, scale, stage_lanes_);
  auto unchecked = shares.are_on_device() ? std::optional(Download(weights)) : std::nullopt;
  step.weigh_losses(std::move(shares));

  const bool trains = step.stages().has_run_both_passes = at::GradMode::is_enabled();
  run(step,
      schedule_for(trains ? Passes::kBoth : Passes::kForward, inputs.size(),
                   policy_for(step.stages())),
      /*keep_graph=*/false);
  if (unchecked) {
    weight_checks_.check(std::move(*unchecked));
  }
  at::Tensor loss = step.mean_loss();
  if (trains) {
    const StreamMismatchIsMeant quiet(step.has_several_streams());
    send_gradients(step.edges(), step.take_gradients());
  }
  return loss;
}

}  // namespace crosslane::pipeline
