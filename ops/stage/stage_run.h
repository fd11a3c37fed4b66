#pragma once

#include "core/random_scope.h"
#include "stage/engine.h"
#include "stage/phase.h"
#include "stage/stage_graph.h"

namespace crosslane {

/// Tensors without history, and which of them had one. A tensor given twice stays one tensor.
struct Detached {
  static Detached of(at::TensorList tensors);

  Tensors tensors;
  std::vector<bool> needs_grad;
};

/// Maps each defined tensor by its index, and one that is there twice only once.
Tensors map_distinct(at::TensorList tensors, c10::function_ref<at::Tensor(size_t)> function);
std::vector<uint32_t> versions_of(const Tensors& tensors);

/// What a run did besides computing its outputs.
struct Effects {
  bool has_drawn = false;
  /// Which inputs it wrote to.
  std::vector<bool> overwritten;
  /// Whether a tape saw what may be a write to the memory of any, counted or not.
  bool has_touched_inputs = false;
  /// For each output, the input whose memory it shares, if any.
  std::vector<std::optional<size_t>> aliased_inputs;
};

/// One run of a stage: whatever this thread does between the constructor and `close`.
class StageRun {
 public:
  struct Settings {
    uint64_t seed;
    /// Only the pipeline keeps the rules under which a stage may use autocast's cache.
    bool caches_casts = false;
    /// Whether another lane is on the same device.
    bool shares_device = false;
    bool shares_the_gil = false;
  };
  struct Result {
    Detached outputs;
    StageGraph graph;
    Effects effects;
  };

  StageRun(const Detached& inputs, Settings settings, RunOfStage run,
           RandomScope::Generators* generators);
  ~StageRun();
  StageRun(const StageRun&) = delete;
  StageRun& operator=(const StageRun&) = delete;

  /// The inputs for the stage's code to use.
  const Tensors& inputs() const { return inputs_; }
  Result close(const Tensors& outputs);

 private:
  Tensors inputs_;
  std::vector<uint32_t> versions_;
  bool cached_casts_before_;
  RunScope run_;
  BackwardOnThisThread engine_;
  RandomScope numbers_;
  StageGraph graph_;
};

}  // namespace crosslane
