#include "pipeline/channelled.h"

namespace crosslane::pipeline {
namespace {

/// Micro-batches are views of one batch, and would see each other's writes in its version. One
/// that requires grad is copied, as a write would change it behind its history's back.
Detached as_own_inputs(const Tensors& inputs) {
  Detached own = Detached::of(inputs);
  for (size_t index = 0; index < inputs.size(); ++index) {
    at::Tensor& input = own.tensors[index];
    if (own.needs_grad[index]) {
      input = input.clone();
    } else if (input.defined() && !input.is_inference()) {
      input = input.variable_data();
    }
  }
  return own;
}

}  // namespace

Channelled::Channelled(StepContext& step, size_t micro_batch, const Bundles& inputs)
    : MicroBatch(step.lanes.size()),
      step_(step),
      micro_batch_(micro_batch),
      portals_(step.wiring, step.several_streams) {
  std::vector<size_t> sizes;
  const Tensors given = flatten(inputs, sizes);
  input_edges_ = c10::fmap(given, edge_to);
  portals_.send(Channel::kCaller, as_own_inputs(given), sizes, std::nullopt, {}, {});
  portals_.set_origins(given);
}

size_t Channelled::forward(size_t stage, const Task& task) {
  const uint64_t first_node = at::sequence_number::peek();
  const auto number = static_cast<int64_t>(stage);
  const Lane& lane = step_.lanes[stage];
  const auto output_sizes = std::make_shared<std::vector<size_t>>();
  auto pass = std::make_unique<StagePass>(
      [this, stage, output_sizes, input_sizes = portals_.sizes_read_by(number)](
          const Tensors& inputs, Phase phase) {
        const auto lock = step_.shared.lock_to_use(stage);
        return flatten(step_.stages.run(stage, micro_batch_, phase, split_by(inputs, input_sizes)),
                       *output_sizes);
      },
      StageRun::Settings{step_.seeds.of(stage, micro_batch_), step_.caches_casts[stage],
                         step_.shares_device(stage), step_.stages.share_the_gil},
      step_.caller);

  Detached inputs = portals_.receive(number, &lane);
  const Tensors received = inputs.tensors;
  const Portals::Watched watched = portals_.watch(number, received, step_.several_devices);
  const Detached outputs = pass->forward(std::move(inputs), task.recompute, task.sums);
  step_.stages.recomputed[stage].runs_twice |= pass->runs_twice();
  portals_.check_writes(number, pass->effects(), watched, received);
  portals_.send(number, outputs, *output_sizes, lane.device(), pass->effects().aliased_inputs,
                received);
  step_.seeds.note_draw(pass->effects().has_drawn);
  if (task.has_weight && std::ranges::find(outputs.needs_grad, true) != outputs.needs_grad.end()) {
    passes[stage] = std::move(pass);
  }
  return at::sequence_number::peek() - first_node;
}

}  // namespace crosslane::pipeline
