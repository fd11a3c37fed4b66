#include "stage/stage_pass.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "stage/split_backward.h"
#include "tape/recorder.h"

namespace crosslane {
namespace {

/// Backward runs beside other lanes' forward passes, and would stop them for each tensor it frees.
void spare_backward_the_gil(const std::vector<Node*>& nodes) {
  std::vector<torch_private::SavedVariable*> saved;
  for (Node* node : nodes) {
    torch_private::list_saved(*node, saved);
  }
  for (torch_private::SavedVariable* one : saved) {
    if (const at::Tensor& data = torch_private::intact_data_of(*one);
        data.defined() && graph::has_view(data)) {
      torch_private::drop_python_objects(*one);
    }
  }
}

}  // namespace

Detached StagePass::run(const Tensors& inputs, Phase phase, const RunOfStage::Asked& asked) {
  StageRun run({inputs, needs_grad_}, settings_, caller_->run.around(phase, asked),
               rerun_ ? &rerun_->generators : nullptr);
  StageRun::Result result = run.close(function_(run.inputs(), phase));
  graph_ = std::move(result.graph);
  effects_ = std::move(result.effects);
  return std::move(result.outputs);
}

Detached StagePass::forward(Detached inputs, const Recompute* recompute, GradientSums* sums) {
  needs_grad_ = std::move(inputs.needs_grad);
  Detached outputs = recompute != nullptr ? record(inputs.tensors, *recompute, sums)
                                          : run(inputs.tensors, Phase::kForward);
  if (recompute == nullptr) {
    const std::vector<Node*> nodes = look_at_graph(sums);
    if (settings_.shares_the_gil) {
      spare_backward_the_gil(nodes);
    }
  }
  if (!rerun_) {
    function_ = nullptr;
  }
  return outputs;
}

StageGraph& StagePass::graph() {
  TORCH_INTERNAL_ASSERT(graph_.has_value());
  return *graph_;
}

edge_list StagePass::cut_off(edge_list outputs, c10::function_ref<bool(const Edge&)> is_earlier,
                             c10::function_ref<c10::Device(const Edge&)> device_for) {
  graph().set_outputs(std::move(outputs));
  edge_list inputs = graph().cut_off(is_earlier, device_for);
  needs_grad_.assign(inputs.size(), true);
  const std::vector<Node*> nodes = look_at_graph(nullptr);
  for (Node* node : nodes) {
    has_pure_backward_ &= !torch_private::has_hooks(*node) && !torch_private::is_custom(*node);
  }
  if (settings_.shares_the_gil) {
    spare_backward_the_gil(nodes);
  }
  return inputs;
}

std::vector<Node*> StagePass::look_at_graph(GradientSums* sums) {
  std::vector<Node*> nodes = graph().own_nodes(sums);
  runs_python_ |=
      std::ranges::any_of(nodes, [](Node* node) { return torch_private::runs_a_program(*node); });
  is_reentrant_ = std::ranges::any_of(nodes, [](const Node* node) {
    return torch_private::is_python_function(*node) &&
           node->name().find("Checkpoint") != std::string::npos;
  });
  return nodes;
}

Detached StagePass::record(const Tensors& inputs, const Recompute& recompute, GradientSums* sums) {
  const auto as_it_is_now = [](const at::Tensor& tensor) { return PastTensor(tensor); };
  rerun_ = Rerun{c10::fmap(inputs, as_it_is_now), c10::fmap(recompute.buffers, as_it_is_now)};
  Tensors known = inputs;
  known.insert(known.end(), recompute.buffers.begin(), recompute.buffers.end());

  const auto asked = std::make_shared<std::atomic<bool>>(false);
  tape::Recorder recorder(known, recompute.parameters, recompute.keeps_some());
  Detached outputs = run(inputs, Phase::kCheckpointing, asked);
  tape::Recording recording = recorder.stop();
  effects_.has_touched_inputs = std::ranges::any_of(inputs, [&](const at::Tensor& input) {
    return input.defined() && graph::has_view(input) &&
           recording.has_written(torch_private::storage_id_of(input));
  });
  std::vector<Node*> nodes = look_at_graph(sums);
  if (*asked) {
    drop_graph(sums);
    return outputs;
  }
  rerun_.reset();
  evict(std::move(recording), std::move(nodes), inputs, outputs.tensors, recompute);
  return outputs;
}

void StagePass::drop_activations(tape::Recording recording, at::TensorList inputs,
                                 at::TensorList outputs, const Recompute& recompute) {
  evict(std::move(recording), look_at_graph(nullptr), inputs, outputs, recompute);
}

void StagePass::evict(tape::Recording recording, std::vector<Node*> nodes, at::TensorList inputs,
                      at::TensorList outputs, const Recompute& recompute) {
  Tensors updated = recompute.buffers;
  std::erase_if(updated, [&](const at::Tensor& buffer) { return !recording.updates_once(buffer); });

  tape::Eviction eviction(std::move(recording), outputs, recompute.kept_share);
  if (recompute.report != nullptr) {
    Tensors state = recompute.buffers;
    state.insert(state.end(), recompute.parameters.begin(), recompute.parameters.end());
    eviction.report_to(*recompute.report, inputs, state);
  }
  // In torch 2.11 it holds a checkpoint's inputs, which the next stage may be the one to read.
  std::erase_if(nodes, [](const Node* node) {
    return torch_private::is_python_function(*node) && node->name() == "_NoopSaveInputsBackward";
  });
  for (Node* node : nodes) {
    eviction.evict_from(*node);
  }
  std::erase_if(nodes, [](const Node* node) { return !torch_private::is_python_function(*node); });
  if (!nodes.empty() && recompute.evict_from_python) {
    recompute.evict_from_python(eviction, nodes);
  }
  if (is_reentrant_ || eviction.has_met_hooks()) {
    updated_buffers_ = c10::fmap(updated, [](const at::Tensor& one) { return PastTensor(one); });
  }
  tape_ = eviction.finish();
}

void StagePass::recompute() {
  if (tape_) {
    tape_->replay();
  } else if (rerun_ && !graph_) {
    const Tensors present =
        c10::fmap(rerun_->inputs, [](const auto& one) { return one.present(); });
    const Tensors inputs =
        map_distinct(present, [&](size_t index) { return rerun_->inputs[index].copy(); });
    past_buffers_ = PastBuffers(rerun_->buffers);
    {
      const PastBuffers::SwappedIn rewound(past_buffers_);
      const at::ThreadLocalStateGuard as_in_forward(caller_->modes);
      run(inputs, Phase::kRecomputing);
    }
    past_buffers_.drop_other_writes();
  }
}

Tensors StagePass::backward(const Tensors& grads, GradientSums& sums, bool keep_graph, bool split) {
  Tensors input_grads(needs_grad_.size());
  if (std::ranges::any_of(grads, &at::Tensor::defined)) {
    recompute();
    if (!updated_buffers_.empty()) {
      past_buffers_ = PastBuffers(updated_buffers_);
    }
    in_backward(~settings_.seed, [&](const StageGraph& graph) {
      if (split) {
        FirstHalf half = run_first_half(graph, graph.roots_for(grads), sums, keep_graph);
        input_grads = std::move(half.input_grads);
        second_half_ = std::move(half.rest);
        saved_for_second_half_ = std::move(half.saved);
      } else {
        input_grads = graph.backward(graph.roots_for(grads), sums, keep_graph);
      }
    });
  }
  if (!split) {
    finish_backward(sums, keep_graph);
  }
  return input_grads;
}

void StagePass::finish_backward(GradientSums& sums, bool keep_graph) {
  if (!second_half_.edges.empty()) {
    sums.set_second_half(true);
    const auto restore = c10::make_scope_exit([&] { sums.set_second_half(false); });
    in_backward(-settings_.seed, [&](const StageGraph& graph) {
      std::exchange(saved_for_second_half_, {}).run([&] {
        graph.backward(std::exchange(second_half_, {}), sums, keep_graph);
      });
    });
  }
  saved_for_second_half_ = {};
  if (tape_ && keep_graph) {
    tape_->rewind();
  } else if (tape_) {
    tape_->release();
  }
  if (rerun_ || !keep_graph) {
    drop_graph(&sums);
  }
}

void StagePass::in_backward(uint64_t seed, c10::function_ref<void(const StageGraph&)> pass) {
  const PastBuffers::SwappedIn rewound(past_buffers_);
  RandomScope numbers(seed);
  if (!effects_.has_drawn) {
    numbers.allow_draws_in_backward();
  }
  pass(graph());
  has_drawn_in_backward_ |= numbers.has_drawn();
}

void StagePass::drop_graph(GradientSums* sums) {
  graph_.reset();
  past_buffers_ = {};
  updated_buffers_.clear();
  if (sums != nullptr && sums->has_own_leaves()) {
    if (settings_.caches_casts) {
      at::autocast::clear_cache();  // It holds every leaf that was cast.
    }
    sums->drop_unreachable_leaves();
  }
}

}  // namespace crosslane
