// A micro-batch whose stages are stretches of the model's own forward.
//
//     its thread   forward ──── a later stage's module ────────────── returns
//                  │ stage 0 │        or parameter        │ stage 1 │
//     lane 0       resume ───┘ waits meanwhile            │         │
//     lane 1                                              resume ───┘
//
// It builds one ordinary graph, which is cut apart when forward returns. Autograd's sequence
// numbers tell which stage made a node.
#pragma once

#include "follow/crossings.h"
#include "follow/open_stage.h"
#include "follow/stage_mover.h"

namespace crosslane::follow {

class Follower final : public pipeline::MicroBatch, public StageMover {
 public:
  Follower(pipeline::StepContext& step, std::shared_ptr<Following> following, size_t micro_batch,
           pipeline::Bundles inputs);
  /// A forward pass that is waiting for its turn is unwound by an exception.
  ~Follower() override;
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;

  size_t forward(size_t stage, const Task& task) override;
  std::optional<pipeline::Seed> seed() const override { return seed_; }
  Detached take_outputs() override;
  void send_gradients(int64_t reader, const Tensors& grads) override;
  Tensors receive_gradients(int64_t writer) override;
  void in_backward(size_t stage, c10::function_ref<void()> pass) override;
  void note_compiled_block() override;
  size_t count_scalars() const override { return scalars_->count(); }

 private:
  void run_forward();
  void finish(const Tensors& returned);
  /// `leaves` are the last of `outputs` many.
  void find_seed(const Formula& formula, at::TensorList leaves, size_t outputs);
  void open();
  void count_ops(size_t count);
  void close(at::TensorList leaving, uint64_t end_node);
  void go_on_to(size_t stage, at::TensorList arguments);

  c10::Device prepare_module(size_t stage, const Tensors& arguments) override;
  std::optional<c10::Device> prepare(OpCall& call) override;
  at::Tensor stand_in_for(const at::Tensor& tensor) override;
  at::Tensor copy_to(const at::Tensor& tensor, c10::Device device) override;
  void execute(OpCall& call) override;
  void note_graph(size_t id, const Tensors& inputs, const Tensors& written) override;

  bool has_rows(const at::Tensor& tensor);
  void check_other_micro_batch(const at::Tensor& tensor, const Origin& origin);
  void check_write(const at::Tensor& tensor);
  void check_coupling(const OpCall& call);
  void note_extents(const OpCall& call);
  void note_factors(const OpCall& call);
  void note_factor(const c10::IValue& value);

  pipeline::StepContext& step_;
  std::shared_ptr<Following> owner_;
  pipeline::Bundles inputs_;
  bool caches_casts_;

  std::unique_ptr<pipeline::ForwardThread> thread_;
  Turn turn_;
  size_t awaited_ = 0;
  bool has_ended_ = false;
  bool is_cancelled_ = false;
  std::exception_ptr error_;

  // These live while the forward pass runs.
  Regions* regions_ = nullptr;
  Scalars* scalars_ = nullptr;
  std::unique_ptr<OpenStage> open_;
  uint64_t first_node_ = 0;
  bool has_met_hooks_ = false;
  ska::flat_hash_set<size_t> ops_;
  size_t op_count_ = 0;
  double epsilon_ = 0;
  /// Such gradients overflow or vanish unless they have their true size.
  bool has_narrow_floats_ = false;
  std::set<std::pair<std::string, int64_t>> extents_;
  std::vector<Following::Factor> factors_;
  /// Of the next factor: the latest tensor of the state, and above it the count of those since.
  int64_t place_ = 0;
  size_t last_entry_ = SIZE_MAX;

  bool builds_graph_ = at::GradMode::is_enabled();
  Crossings crossings_;
  std::vector<InFlight> outputs_;
  std::vector<bool> needs_grad_;
  std::optional<pipeline::Seed> seed_;
};

}  // namespace crosslane::follow
