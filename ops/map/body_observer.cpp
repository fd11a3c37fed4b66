#include "map/body_observer.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/variable.h>

#include "core/random_scope.h"
#include "core/torch_private.h"
#include "map/vmap_limits.h"

namespace crosslane::mapping {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

/// How many of the bodies that are running on this thread do so under vmap.
thread_local int vectorised_bodies = 0;

size_t count_saved_tensor_hooks() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

size_t hash_step(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  size_t hash = std::hash<c10::OperatorHandle>()(op);
  const auto mix = [&](int64_t value) { hash = c10::hash_combine(hash, value); };
  graph::for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (tensor.defined() && !tensor.is_nested()) {
      mix(static_cast<int64_t>(tensor.scalar_type()));
      for (const c10::SymInt& size : tensor.sym_sizes()) {
        mix(size.maybe_as_int().value_or(-1));
      }
    }
  });
  for (const c10::IValue& argument : arguments) {
    if (argument.isInt()) {
      mix(argument.toInt());
    } else if (argument.isIntList()) {
      for (const c10::IValue& item : argument.toListRef()) {
        mix(item.toInt());
      }
    }
  }
  return hash;
}

/// Keeps vmap's warning about an op with no batching rule for `explain_map`: there is nothing that
/// the user could do about it.
class UnbatchedOpWarnings final : public c10::WarningHandler {
 public:
  explicit UnbatchedOpWarnings(std::string& op_name) : op_name_(op_name) {}

  void process(const c10::Warning& warning) override {
    constexpr std::string_view kLead = "not yet implemented the batching rule for ";
    const std::string& message = warning.msg();
    if (const size_t lead = message.find(kLead); lead != std::string::npos) {
      const size_t start = lead + kLead.size();
      op_name_ = message.substr(start, message.find(". ", start) - start);
    } else {
      others_->process(warning);
    }
  }

 private:
  std::string& op_name_;
  c10::WarningHandler* others_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard installed_{this};
};

}  // namespace

Tensors BodyObserver::run(at::TensorList slices) {
  slices_ = slices;
  saved_tensor_hooks_ = count_saved_tensor_hooks();
  Tensors outputs;
  try {
    const int outside =
        std::exchange(vectorised_bodies, vectorised_bodies + (options_.layer != nullptr ? 1 : 0));
    const auto restore = c10::make_scope_exit([&] { vectorised_bodies = outside; });
    std::ranges::for_each(slices, watch_grad_queries);
    const Scope observing(Role::kCalls, this);
    outputs = body_.run(slices);
  } catch (const std::exception& error) {
    if (!verdict_ || !body_.recoverable(error)) {
      throw;
    }
  }
  if (verdict_) {
    std::rethrow_exception(verdict_);
  }
  return outputs;
}

void BodyObserver::see(const c10::OperatorHandle& op, DispatchKeySet keys,
                       torch::jit::Stack& stack) {
  if (depth_ > 0) {
    run_op(op, keys, stack);
  } else if (torch_private::tls_is_dispatch_key_excluded(kRandomScopeKey)) {
    // torch.tensor switches this key off while it fills a tensor, which then comes as lift_fresh.
    if (options_.recorder != nullptr) {
      options_.recorder->note_value_read(op);
    }
    run_op(op, keys, stack);
  } else {
    see_body_op(op, keys, stack);
  }
}

void BodyObserver::see_body_op(const c10::OperatorHandle& op, DispatchKeySet keys,
                               torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  // torch.tensor detaches its result in place, which vmap cannot do and a new tensor does not need.
  if (options_.slice_temporaries && schema.name() == "aten::detach_" &&
      !functorch::unwrapped(stack.back().toTensor()).requires_grad()) {
    return;
  }
  std::optional<c10::ScalarType> too_wide;
  at::Tensor may_tie;
  {
    // The observer's own ops must not be observed.
    const torch_private::ExcludeDispatchKeyGuard unobserved(kObserverKey);
    const auto arguments = torch::jit::last(stack, schema.arguments().size());
    check_step(op, arguments);
    if (options_.layer != nullptr) {
      too_wide = dtype_that_must_not_win(*options_.layer, op, arguments);
      may_tie = picks_among_ties(op, arguments) ? arguments[0].toTensor() : may_tie;
    }
    if (options_.recorder != nullptr) {
      options_.recorder->note_arguments(op, arguments, temporaries_);
    }
    for (auto argument = stack.end() - std::ssize(arguments); argument != stack.end(); ++argument) {
      if (options_.measures && argument->isGenerator()) {
        *argument = argument->toGenerator().clone();
      }
    }
  }
  {
    const UnbatchedOpWarnings quiet(measures_.unbatched_op);
    run_op(op, keys, stack);
  }
  const torch_private::ExcludeDispatchKeyGuard unobserved(kObserverKey);
  if (may_tie.defined() && options_.layer->is_sliced(may_tie)) {
    stack.back() = shared_among_ties(stack.back().toTensor(), may_tie);
  }
  if (too_wide && stack.back().isTensor() &&
      may_differ_from_loop(stack.back().toTensor().scalar_type(), *too_wide)) {
    stop("vmap would give " + schema.name() + " the dtype of a 0-dim slice");
  }
  if (options_.slice_temporaries && makes_temporary(schema) && schema.returns().size() == 1) {
    slice_temporary(stack.back());
  }
  const auto results = torch::jit::last(stack, schema.returns().size());
  temporaries_.after(op, results);
  graph::for_each_tensor(results, watch_grad_queries);
  if (options_.recorder != nullptr) {
    options_.recorder->note_results(results);
  }
}

void BodyObserver::check_step(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (const auto foreign = temporaries_.before(op, arguments)) {
    refuse_write(op, *foreign);
  }
  graph::for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_left_over(tensor)) {
      refuse(
          "the body uses a tensor that it kept from an earlier slice; slices run in no order, so "
          "return the value and combine the results afterwards");
    }
  });
  if (options_.layer != nullptr && writes_slices_to_shared(*options_.layer, op, arguments)) {
    stop(std::string(kWritesToSharedTemporary));
  }
  if (const char* fault =
          options_.layer != nullptr ? fault_of_vmap(*options_.layer, op, arguments) : nullptr) {
    stop(c10::str(fault, " in ", op.schema().name()));
  }
  if (count_saved_tensor_hooks() != saved_tensor_hooks_) {
    // A checkpoint would call its function in backward, on slices of a vmap that is long gone.
    if (options_.layer != nullptr) {
      stop("the body uses saved-tensor hooks, as torch.utils.checkpoint does");
    }
    if (options_.recorder != nullptr) {
      options_.recorder->give_up("uses saved-tensor hooks, as torch.utils.checkpoint does");
    }
  }
  if (options_.measures || options_.expected != nullptr) {
    follow_trail(hash_step(op, arguments));
    has_drawn_ = has_drawn_ || graph::is_random(op, arguments);
  }
}

bool BodyObserver::is_left_over(const at::Tensor& tensor) const {
  return options_.layer != nullptr && tensor.defined() && options_.layer->is_sliced(tensor) &&
         !temporaries_.made(tensor) && !temporaries_.owns(tensor) &&
         std::ranges::none_of(slices_, [&](const at::Tensor& slice) {
           return memory_of(slice) == memory_of(tensor);
         });
}

/// Under vmap every tensor denies that it requires grad. Code that asks, as a module does before it
/// sets up its backward hooks, would silently take the wrong branch, and so must run in a loop.
void BodyObserver::watch_grad_queries(const at::Tensor& tensor) {
  struct Watched final : torch_private::AutogradMeta {
    bool requires_grad() const override {
      auto* const asker = static_cast<BodyObserver*>(innermost(Role::kCalls));
      const Observer* const rewriter = innermost(Role::kRewriter);
      if (asker != nullptr && asker->depth_ == 0 && !asker->verdict_ && vectorised_bodies > 0 &&
          at::GradMode::is_enabled() && (rewriter == nullptr || !rewriter->is_busy()) &&
          !torch_private::tls_is_dispatch_key_excluded(kObserverKey)) {
        asker->verdict_ = std::make_exception_ptr(
            c10::Error("the body asks whether a slice requires grad, as hooks do"));
      }
      return false;
    }
  };
  if (vectorised_bodies > 0 && tensor.defined() &&
      tensor.key_set().has(DispatchKey::FuncTorchBatched) &&
      torch_private::autograd_meta(tensor) == nullptr &&
      functorch::unwrapped(tensor).requires_grad()) {
    torch_private::set_autograd_meta(tensor, std::make_unique<Watched>());
  }
}

void BodyObserver::follow_trail(size_t step) {
  const size_t position = measures_.trail.size();
  measures_.trail.push_back(step);
  // A body that has drawn random numbers goes on: a restart would draw different ones.
  if (const Trail* expected = options_.expected;
      expected != nullptr && !has_drawn_ &&
      (position >= expected->size() || (*expected)[position] != step)) {
    stop("the body has changed since it was probed");
  }
}

void BodyObserver::run_op(const c10::OperatorHandle& op, DispatchKeySet keys,
                          torch::jit::Stack& stack) {
  ++depth_;
  const auto leave = c10::make_scope_exit([&] { --depth_; });
  const c10::DeviceType device = slices_[0].device().type();
  const bool autocasts = options_.layer != nullptr && at::autocast::is_autocast_available(device) &&
                         at::autocast::is_autocast_enabled(device);
  if (!autocasts && !options_.measures) {
    const torch_private::ExcludeDispatchKeyGuard unobserved(kObserverKey);
    pass_on(Role::kCalls, op, keys, stack);
    return;
  }

  const c10::SymInt bytes_before = measures_.slice_bytes;
  // Autocast lies below vmap, where it would see other ops than a loop calls: linear as a product
  // and a sum, for one. So it is applied here, and kept from what a batching rule calls.
  const DispatchKey cast = autocasts
                               ? at::autocast::get_autocast_dispatch_key_from_device_type(device)
                               : DispatchKey::Undefined;
  if (autocasts && op.hasKernelForDispatchKey(cast) && !op.isKernelFallthroughKernel(cast) &&
      op.schema().name().starts_with("aten::")) {
    op.callBoxedForDispatchKey(cast, stack);
  } else {
    const bool calls_other_ops =
        op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
        !op.schema().name().starts_with("aten::");
    const torch_private::ExcludeDispatchKeyGuard uncast(
        autocasts && !calls_other_ops ? DispatchKeySet(cast) : DispatchKeySet());
    pass_on(Role::kCalls, op, keys, stack);
  }

  // Count at the innermost op, so that what a composite op makes on the way counts too.
  const auto& returns = op.schema().returns();
  if (options_.measures && measures_.slice_bytes.is_same(bytes_before) && !returns.empty() &&
      returns[0].alias_info() == nullptr) {
    graph::for_each_tensor(torch::jit::last(stack, returns.size()), [&](const at::Tensor& result) {
      if (result.defined() && options_.layer->is_sliced(result)) {
        measures_.slice_bytes += result.sym_numel() * result.element_size();
      }
    });
  }
}

void BodyObserver::slice_temporary(c10::IValue& result) const {
  if (result.isTensor() && !options_.layer->is_sliced(result.toTensor())) {
    result = options_.layer->slices_of(
        options_.layer->batch_of(result.toTensor()).clone(at::MemoryFormat::Contiguous));
  }
}

void BodyObserver::refuse_write(const c10::OperatorHandle& op, const at::Tensor& target) {
  std::string name = c10::str("a tensor of shape ", target.sym_sizes(),
                              " that is in args or that the body closes over");
  for (size_t index = slices_.size(); index-- > 0;) {
    if (memory_of(slices_[index]) == memory_of(target)) {
      name = body_.slice_name(index);
    }
  }
  refuse(c10::str(assigns_data(op.schema()) ? "assigning to .data" : op.schema().name(),
                  " would mutate ", name, " in place; a body may write only to tensors that it ",
                  "made, so clone it first, or return the new value"));
}

void BodyObserver::refuse(const std::string& message) {
  verdict_ = std::make_exception_ptr(Refusal("crosslane.map: " + message));
  std::rethrow_exception(verdict_);
}

void BodyObserver::stop(const std::string& reason) {
  if (!verdict_) {
    verdict_ = std::make_exception_ptr(c10::Error(reason));
  }
  std::rethrow_exception(verdict_);
}

Recorder* BodyObserver::Enclosing::recorder() const {
  return observer_ != nullptr && observer_->depth_ == 0 ? observer_->options_.recorder : nullptr;
}

void BodyObserver::Enclosing::note(const Recording& inner, at::TensorList xs,
                                   std::optional<int64_t> chunk_size, at::TensorList results,
                                   const c10::SymInt& bytes) const {
  if (observer_ == nullptr) {
    return;
  }
  observer_->measures_.slice_bytes += bytes;
  if (observer_->depth_ > 0) {
    return;
  }
  observer_->has_drawn_ = true;  // The inner body may have drawn.
  observer_->follow_trail(bytes.maybe_as_int().value_or(-1));
  if (Recorder* outer = recorder()) {
    outer->note_nested_map(inner, xs, chunk_size, results, observer_->temporaries_);
  }
  for (const at::Tensor& result : results) {
    observer_->temporaries_.adopt(result);
    watch_grad_queries(result);
  }
}

}  // namespace crosslane::mapping
