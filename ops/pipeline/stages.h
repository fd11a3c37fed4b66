// What the runner needs to know of a model's stages, whichever language they are written in.
#pragma once

#include <crosslane/checkpoint.h>

#include <exception>

#include "core/window.h"
#include "pipeline/channels.h"
#include "pipeline/early_backward.h"
#include "pipeline/timeline.h"
#include "schedule/policy.h"
#include "stage/phase.h"
#include "tape/eviction.h"

namespace crosslane::pipeline {

class MicroBatch;
struct StepContext;

/// The stages of one call.
class Stages {
 public:
  virtual ~Stages() = default;

  /// Gets the channels that the stage reads and returns those that it writes, each in the order of
  /// their numbers. Called on the stage's lane. `phase` is this pipeline's own.
  virtual Bundles run(size_t stage, size_t micro_batch, Phase phase, const Bundles& inputs) = 0;

  /// Called on the caller's thread, as each run begins.
  virtual void begin_run() {}
  /// Called around each lane's tasks, and around a forward pass's wait for its next lane. It must
  /// call `tasks` on this thread, without the GIL.
  virtual void host_lane(const std::function<void()>& tasks) { tasks(); }

  /// Called after a forward pass that is to be recomputed, if its graph has such nodes.
  virtual void evict_from_python(tape::Eviction& /*eviction*/,
                                 const std::vector<torch::autograd::Node*>& /*nodes*/) {}

  /// The error, with a note on where it arose.
  virtual std::exception_ptr annotate(const std::exception_ptr& error, const std::string& note);
  /// Called on the caller's thread while it waits. It may throw to stop the run.
  virtual void poll() {}

  /// With `wants_gradients`, called for each stage once its backward tasks are done, last stage
  /// first and with its lane current. It gets each leaf's summed gradient, and must not change it.
  virtual void gradients_ready(size_t /*stage*/, const Tensors& /*leaves*/,
                               const Tensors& /*grads*/) {}
  bool wants_gradients = false;
  /// Whether the stages run Python.
  bool share_the_gil = false;

  /// If set, it makes each micro-batch, and the stages are no functions of channels.
  std::function<std::unique_ptr<MicroBatch>(StepContext&, const Bundles& inputs)> follow;
  /// For a model that keeps something of a call in its attributes, from one stage to another.
  bool one_forward_at_a_time = false;
  /// No second backward pass will come, even if the first retains the caller's graph.
  bool has_one_backward = false;

  /// In the place of the runner's.
  std::optional<schedule::Policy> policy;
  /// For each stage, the share of its activations that a recompute spares. Empty for none.
  std::vector<double> kept_shares;
  /// If set, a call's backward passes start early where earlier calls speak for that.
  std::shared_ptr<BackwardHabit> habit;
  /// The runner sets it.
  bool has_run_both_passes = false;

  /// If set, each task is timed into it.
  std::shared_ptr<Timeline> timeline;
  std::vector<Channel> channels;
  /// For each stage.
  Bundles parameters;
  std::vector<NamedTensors> buffers;
  /// Those of the parameters and buffers that are copies of a tensor on another device.
  Tensors copies;
  /// For each stage, onto its offloaded weights. Empty if there are none at all.
  std::vector<std::vector<Window>> windows;

  /// How a stage's first micro-batch is recomputed.
  struct Recomputed {
    std::optional<tape::Report> report;
    bool runs_twice = false;
  };
  /// For each stage. The step fills it in.
  std::vector<Recomputed> recomputed;
};

}  // namespace crosslane::pipeline
