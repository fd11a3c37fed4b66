#pragma once

#include <torch/csrc/jit/runtime/graph_executor.h>

#include "core/observer.h"
#include "follow/layout.h"
#include "follow/op_call.h"

namespace crosslane::follow {

/// TorchScript's optimiser would give the ops of several stages one node, in the first of them.
struct OpByOp : torch::jit::GraphOptimizerEnabledGuard {
  OpByOp() : GraphOptimizerEnabledGuard(false) {}
};

/// Brings the arguments of each op to one device, while the model goes on holding the originals.
class Mover : public Observer {
 public:
  /// The one that observes this thread, if any.
  static Mover* current() { return dynamic_cast<Mover*>(innermost(Role::kRewriter)); }

  /// A module of this stage is about to be called. Returns its arguments as they are on its device,
  /// for kernels that go past the dispatcher.
  Tensors enter(size_t stage, const Tensors& arguments);
  /// A compiled block is about to run, whose ops it will not see.
  virtual void note_compiled_block() {}
  /// A graph of the user's that Inductor has compiled is about to run, and write to some inputs.
  /// Only its calls of ATen are seen, and whatever else those write to is its own.
  void begin_graph(size_t id, const Tensors& inputs, const Tensors& written);
  void end_graph() { is_in_graph_ = false; }
  /// How many scalars that come from all rows it has met so far.
  virtual size_t count_scalars() const { return 0; }
  bool is_busy() const final { return is_busy_; }
  const std::vector<Lane>& lanes() const { return layout_.lanes(); }

 protected:
  struct Copy {
    at::Tensor original;
    at::Tensor copy;
    uint32_t version;
    /// As they were when the two last had one history.
    Edge original_edge;
    Edge copy_edge;
    /// The original's values are out of date.
    bool is_written = false;
  };

  explicit Mover(const Layout& layout) : layout_(layout) {}

  virtual bool is_active() const { return true; }
  /// Returns the device on which the module runs.
  virtual c10::Device prepare_module(size_t stage, const Tensors& arguments) = 0;
  /// Returns the device on which the op runs; none to leave its arguments alone.
  virtual std::optional<c10::Device> prepare(OpCall& call) = 0;
  /// The tensor to use in the place of one that the model names.
  virtual at::Tensor stand_in_for(const at::Tensor& tensor) { return tensor; }
  virtual at::Tensor copy_to(const at::Tensor& tensor, c10::Device device) = 0;
  /// Called with the arguments in place. It must call `run`.
  virtual void execute(OpCall& call) { run(call); }
  virtual void wrote_to(Copy& copy) = 0;
  virtual void note_graph(size_t /*id*/, const Tensors& /*inputs*/, const Tensors& /*written*/) {}

  static void run(OpCall& call);
  at::Tensor local(const at::Tensor& given, c10::Device device);
  /// Calls `wrote_to` for the copies in this memory.
  void note_write_to(const void* storage_id);
  /// Frees the copies that the model does not hold.
  void drop_unused_copies();

  const Layout& layout_;
  std::vector<Copy> copies_;
  bool is_in_graph_ = false;

 private:
  void see(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) final;
  void move_arguments(OpCall& call, c10::Device device);

  /// The ops that an op calls, and our own, pass through.
  bool is_busy_ = false;
};

}  // namespace crosslane::follow
