#include "follow/follower.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

#include "stage/cast_cache.h"

namespace crosslane::follow {

using Rows = Following::Rows;

namespace {

bool is_narrow(at::ScalarType type) {
  return type == at::kHalf || c10::isFloat8Type(type);
}

double half_epsilon_of(at::ScalarType type) {
  if (type == at::kHalf) {
    return std::numeric_limits<at::Half>::epsilon();
  }
  return type == at::kBFloat16 ? static_cast<double>(std::numeric_limits<at::BFloat16>::epsilon())
                               : 0;
}

}  // namespace

Follower::Follower(pipeline::StepContext& step, std::shared_ptr<Following> following,
                   size_t micro_batch, pipeline::Bundles inputs)
    : MicroBatch(step.lanes.size()),
      StageMover(*following, micro_batch, 0),
      step_(step),
      owner_(std::move(following)),
      inputs_(std::move(inputs)),
      caches_casts_(std::ranges::count(step.caches_casts, false) == 0),
      crossings_(step.lanes.size()) {}

Follower::~Follower() {
  if (thread_) {
    is_cancelled_ = true;
    thread_->resume();
    step_.threads.give_back(std::move(thread_));
  }
}

size_t Follower::forward(size_t stage, const Task& task) {
  if (stage != awaited_) {
    return 0;
  }
  turn_ = {stage, task.recompute != nullptr ? std::optional(*task.recompute) : std::nullopt,
           pipeline::LaneThreads::settings()};
  const auto lock = step_.shared.lock_to_use(stage);
  if (stage == 0) {
    thread_ = step_.threads.take([this] {
      try {
        run_forward();
      } catch (...) {
        error_ = is_cancelled_ ? nullptr : std::current_exception();
      }
      has_ended_ = true;
    });
  }
  thread_->resume();
  if (has_ended_) {
    step_.threads.give_back(std::move(thread_));
  }
  if (error_) {
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
  return std::exchange(op_count_, 0);
}

void Follower::run_forward() {
  const at::ThreadLocalStateGuard as_the_caller(step_.caller->modes);
  const RunScope phase(step_.caller->run.around(Phase::kForward, nullptr));
  const BackwardOnThisThread engine;
  const OpByOp unfused;
  const AutocastNesting keeps_casts(caches_casts_);
  at::autocast::set_autocast_cache_enabled(caches_casts_);
  // One for all stages, as a checkpoint notes the generators before its stage has begun.
  RandomScope numbers(step_.seeds.of(0, micro_batch_));
  for (size_t stage = 0; stage < step_.lanes.size(); ++stage) {
    if (step_.shares_device(stage)) {
      numbers.share_device();
    }
  }
  Regions regions;
  Scalars scalars(
      regions, [&](const std::string& reason) { following_.couple(reason); },
      following_.rows > Rows::kWatched, following_.rows == Rows::kTrial);
  regions_ = &regions;
  scalars_ = &scalars;
  const auto clean_up = c10::make_scope_exit([&] {
    open_.reset();
    copies_.clear();
    inputs_.clear();
    step_.seeds.note_draw(numbers.has_drawn());
  });

  // Here and not for each stage, as a block of the model's puts back the keys that it found.
  const torch_private::IncludeDispatchKeyGuard for_recorders(
      step_.recomputes[micro_batch_] ? c10::DispatchKeySet(kKernelObserverKey)
                                     : c10::DispatchKeySet());
  first_node_ = at::sequence_number::peek();
  pipeline::Bundles returned;
  {
    const Scope observing(Role::kRewriter, this);
    open();
    returned = step_.stages.run(0, micro_batch_, Phase::kForward, inputs_);
  }
  TORCH_CHECK_VALUE(returned.size() == 1 && std::ranges::all_of(returned[0], &at::Tensor::defined),
                    "crosslane.Pipeline: with automatic stages, the model returns one channel of ",
                    "tensors, none of them undefined");
  finish(returned[0]);
}

void Follower::finish(const Tensors& returned) {
  go_on_to(step_.lanes.size() - 1, returned);
  Tensors outputs = c10::fmap(
      returned, [&](const at::Tensor& one) { return layout_.behind_window(stand_in_for(one)); });
  Following::Seen& seen = following_.seen[micro_batch_];
  seen = {scalars_->finish(outputs), std::reduce(ops_.begin(), ops_.end()),
          scalars_->hash_of_reads(), epsilon_, std::move(extents_)};
  following_.note_factors(std::exchange(factors_, {}));
  if (following_.rows > Rows::kWatched) {
    std::ranges::move(std::exchange(seen.scalars.leaves, {}), std::back_inserter(outputs));
  } else {
    seen.scalars.leaves = Detached::of(seen.scalars.leaves).tensors;
  }
  close(outputs, at::sequence_number::peek());
  if (builds_graph_) {
    // This frees Python objects. Outside its host, the thread would get a new state for each.
    step_.stages.host_lane([&] { crossings_.cut(passes, layout_, outputs); });
    if (step_.stages.habit) {
      find_seed(seen.scalars.formula, at::TensorList(outputs).slice(returned.size()),
                outputs.size());
    }
  }
  Detached detached = Detached::of(outputs);
  needs_grad_ = std::move(detached.needs_grad);
  outputs_ = c10::fmap(detached.tensors, [&](const at::Tensor& output) {
    return sent(output, following_.origin_of(output));
  });
}

/// With one sum or mean that has a gradient, the rest of the formula only gives the factor.
void Follower::find_seed(const Formula& formula, at::TensorList leaves, size_t outputs) {
  const auto is_pure = [](const auto& pass) { return !pass || pass->has_pure_backward(); };
  if (has_narrow_floats_ || !std::ranges::all_of(passes, is_pure) ||
      std::ranges::count_if(leaves, &at::Tensor::requires_grad) != 1) {
    return;
  }
  const size_t index = std::ranges::find_if(leaves, &at::Tensor::requires_grad) - leaves.begin();
  const at::Tensor& leaf = leaves[index];
  const Term::Kind kind = formula.leaves()[index]->kind;
  if (kind <= Term::Kind::kMean && leaf.is_floating_point() && leaf.device() == lane().device() &&
      stage_ + 1 == passes.size()) {
    const LaneGuard on_its_lane(lane());
    const at::Tensor gradient = kind == Term::Kind::kSum ? at::ones({}, leaf.options())
                                                         : leaves[index + 1].to(leaf.options());
    seed_ = {outputs - leaves.size() + index, outputs,
             InFlight::send({gradient}, /*record_now=*/false)[0]};
  }
}

void Follower::open() {
  stage_ = turn_.stage;
  open_ = std::make_unique<OpenStage>(
      turn_, lane(), StageGraph(first_node_, caches_casts_, following_.caller_thread));
  // A kernel that goes past the dispatcher may read whatever an earlier stage left on the device.
  bool is_previous = true;
  for (size_t earlier = stage_; has_streams(lane().device()) && earlier-- > 0;) {
    if (const auto& end = following_.end_of(micro_batch_, earlier);
        end && (std::exchange(is_previous, false) || end->stream().device() == lane().device())) {
      end->block(lane().stream());
    }
  }
}

void Follower::close(at::TensorList leaving, uint64_t end_node) {
  drop_unused_copies();
  std::unique_ptr<StagePass> pass =
      open_->close(leaving, end_node,
                   {step_.seeds.of(stage_, micro_batch_), caches_casts_,
                    step_.shares_device(stage_), step_.stages.share_the_gil});
  if (std::exchange(has_met_hooks_, false)) {
    pass->note_saved_tensor_hooks();
  }
  if (builds_graph_) {
    passes[stage_] = std::move(pass);
  }
  if (has_streams(lane().device())) {
    const auto end = std::make_shared<StreamMark>(lane().stream());
    if (step_.several_streams) {
      end->pin();
    }
    following_.end_of(micro_batch_, stage_) = end;
  }
  open_.reset();
  first_node_ = end_node;
  following_.forget_freed_memory();
}

void Follower::go_on_to(size_t stage, at::TensorList arguments) {
  if (!is_cancelled_ && stage > stage_ && open_->is_innermost() && regions_->may_cut(arguments)) {
    // A Function that is beginning has its node already.
    close(arguments, at::sequence_number::peek() - (regions_->is_in_function() ? 1 : 0));
    awaited_ = stage;
    // Python keeps the GIL for some ops, such as slicing, and lets go of it here.
    step_.stages.host_lane([&] { thread_->yield(); });
    if (!is_cancelled_) {
      open();
    }
  }
  TORCH_CHECK(!is_cancelled_, "crosslane.Pipeline: another micro-batch has failed");
}

c10::Device Follower::prepare_module(size_t stage, const Tensors& arguments) {
  go_on_to(stage, arguments);
  return lane().device();
}

std::optional<c10::Device> Follower::prepare(OpCall& call) {
  size_t latest = stage_;
  call.for_each_tensor([&](const at::Tensor& tensor, uint64_t /*bit*/) {
    if (const Layout::Entry* entry = layout_.find(tensor)) {
      latest = std::max(latest, entry->stage);
    }
  });
  if (latest > stage_ || is_cancelled_) {
    Tensors arguments;
    call.for_each_tensor(
        [&](const at::Tensor& one, uint64_t /*bit*/) { arguments.push_back(one); });
    go_on_to(latest, arguments);
  }
  call.for_each_tensor([&](const at::Tensor& tensor, uint64_t bit) {
    const bool is_written = (call.facts.written & bit) != 0;
    if (is_written) {
      check_write(tensor);
    }
    if (const Layout::Entry* entry = layout_.find(tensor)) {
      following_.note_use(*entry, entry->stage != stage_, is_written);
      if (std::exchange(last_entry_, entry->number) != entry->number) {
        place_ = static_cast<int64_t>(entry->number) + 1;
      }
    }
  });
  return StageMover::prepare(call);
}

at::Tensor Follower::stand_in_for(const at::Tensor& tensor) {
  at::Tensor newest = StageMover::stand_in_for(tensor);
  if (const Layout::Entry* entry = layout_.find(newest)) {
    if (entry->stage != stage_) {
      open_->note_borrowed(entry->tensor);
    }
    return newest;
  }
  const std::optional<Origin> origin = following_.origin_of(newest);
  if (origin && origin->micro_batch != Origin::kCaller && origin->micro_batch != micro_batch_) {
    check_other_micro_batch(newest, *origin);
  }
  const bool is_own = origin && origin->micro_batch == micro_batch_ && origin->stage == stage_;
  if (!is_own && (origin || stage_ > 0) && newest.device() == lane().device() &&
      (origin || has_streams(newest.device())) && open_->note_arrival(newest)) {
    sent(newest, origin).receive(lane().stream(), Direction::kForward);
  }
  return newest;
}

at::Tensor Follower::copy_to(const at::Tensor& tensor, c10::Device device) {
  at::Tensor copy = StageMover::copy_to(tensor, device);
  open_->note_arrival(copy);
  scalars_->note_copy(copy, tensor);
  return copy;
}

void Follower::execute(OpCall& call) {
  const auto run_op = [&] { StageMover::execute(call); };
  count_ops(1);
  Tensors arguments;
  bool has_values = false;
  bool makes_rows = false;
  const bool follows_rows = following_.rows != Rows::kIgnored;
  call.for_each_tensor([&](const at::Tensor& tensor, uint64_t bit) {
    arguments.push_back(tensor);
    has_narrow_floats_ |= tensor.requires_grad() && is_narrow(tensor.scalar_type());
    if (follows_rows && (call.facts.templates & bit) == 0) {
      has_values = true;
      makes_rows = makes_rows || has_rows(tensor);
    }
  });
  if (follows_rows) {
    ops_.insert(call.facts.hash);
    check_coupling(call);
    if (following_.rows == Rows::kTrial) {
      note_extents(call);
    } else if (following_.rows == Rows::kStrict && call.facts.factors != 0) {
      note_factors(call);
    }
    scalars_->see(call, [&](const at::Tensor& tensor) { return has_rows(tensor); }, run_op);
  } else {
    run_op();
  }

  for (const at::Tensor& result : call.results()) {
    open_->note_result(result);
    has_narrow_floats_ |= is_narrow(result.scalar_type());
    epsilon_ = std::max(epsilon_, half_epsilon_of(result.scalar_type()));
    const auto shares_memory = [&](const at::Tensor& argument) {
      return torch_private::storage_id_of(argument) == torch_private::storage_id_of(result);
    };
    // A factory may have been given the number of rows.
    if (call.facts.name == "lift_fresh" || std::ranges::none_of(arguments, shares_memory) ||
        (call.facts.written != 0 && following_.origin_of(result))) {
      following_.note_origin(result,
                             {micro_batch_, stage_, has_values ? makes_rows : result.dim() > 0});
    }
  }
  if (std::ranges::any_of(arguments, &at::Tensor::is_floating_point)) {
    regions_->note_op(arguments);
  }
}

void Follower::note_compiled_block() {
  constexpr size_t kOpsInBlock = 40;  // About as long as the host takes for it.
  count_ops(kOpsInBlock);
  regions_->note_op({});  // It may be all that runs inside a checkpoint.
}

void Follower::count_ops(size_t count) {
  op_count_ += count;
  has_met_hooks_ |= regions_->is_under_hooks();
}

Detached Follower::take_outputs() {
  return {c10::fmap(std::exchange(outputs_, {}), [](const InFlight& one) { return one.receive(); }),
          needs_grad_};
}

void Follower::send_gradients(int64_t reader, const Tensors& grads) {
  crossings_.send_gradients(reader, grads, step_.several_streams);
}

Tensors Follower::receive_gradients(int64_t writer) {
  return writer == pipeline::Channel::kCaller ? Tensors() : crossings_.receive_gradients(writer);
}

void Follower::in_backward(size_t stage, c10::function_ref<void()> pass) {
  std::optional<BackwardMover> mover;
  if (has_streams(step_.lanes[stage].device()) || step_.several_devices ||
      following_.rows == Rows::kTrial) {
    if (passes[stage]->runs_python()) {
      mover.emplace(following_, micro_batch_, stage);
    }
  }
  pass();
}

}  // namespace crosslane::follow
