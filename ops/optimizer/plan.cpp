#include "optimizer/plan.h"

#include <ATen/ATen.h>

#include <map>

#include "core/torch_private.h"
#include "optimizer/clipping.h"

namespace crosslane::optimizer {
namespace {

using Kind = Outcome::Kind;

const char* gradient_obstacle(const at::Tensor& param, const at::Tensor& grad) {
  if (!is_plain_dense(grad)) {
    return grad.layout() != at::kStrided ? "a gradient is sparse"
                                         : "a gradient is not a plain dense tensor with data";
  }
  if (grad.dtype() != param.dtype() || grad.device() != param.device() ||
      grad.sizes() != param.sizes()) {
    return "a gradient differs from its parameter in shape, dtype or device";
  }
  return nullptr;
}

/// Parameters that overlap cannot be updated in parallel. Strided ones may interleave without
/// overlapping, so only their first elements are compared.
bool any_share_memory(const std::vector<Entry>& entries) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const Entry& entry : entries) {
    const at::Tensor& param = entry.param.tensor();
    if (const auto start = reinterpret_cast<uintptr_t>(entry.param.address()); start != 0) {
      spans.emplace_back(start,
                         start + (param.is_non_overlapping_and_dense() ? param.nbytes() : 1));
    }
  }
  std::ranges::sort(spans);
  return std::ranges::adjacent_find(spans, [](const auto& one, const auto& next) {
           return next.first < one.second;
         }) != spans.end();
}

/// With many small tensors, the guards mostly wait for memory. This asks early for the headers of
/// the entries to come: first the tensors', and then those that they point to.
void fetch_ahead(const std::vector<Entry>& entries, size_t index) {
  constexpr size_t kAhead = 2;
  constexpr size_t kCacheLine = 64;
  const auto for_each_header = [&](size_t position, const auto& visit) {
    if (position < entries.size()) {
      const Entry& entry = entries[position];
      for (const Guarded* one : {&entry.param, &entry.step, &entry.slots[0], &entry.slots[1]}) {
        visit(one->tensor());
      }
    }
  };
  const auto fetch = [](const at::Tensor& tensor) {
    for (size_t offset = 0; offset < torch_private::kTensorHeaderBytes; offset += kCacheLine) {
      __builtin_prefetch(static_cast<const char*>(torch_private::id_of(tensor)) + offset);
    }
  };
  const auto fetch_parts = [](const at::Tensor& tensor) {
    const auto* storage = static_cast<const char*>(torch_private::storage_id_of(tensor));
    __builtin_prefetch(storage);
    __builtin_prefetch(storage == nullptr ? storage : storage + kCacheLine);
    __builtin_prefetch(torch_private::autograd_meta(tensor));
  };
  const auto for_grad = [&](size_t position, const auto& visit) {
    if (position < entries.size()) {
      visit(entries[position].grad());
    }
  };
  for_each_header(index + 4 * kAhead, fetch);
  for_each_header(index + 3 * kAhead, fetch_parts);
  for_grad(index + 2 * kAhead, fetch);
  for_grad(index + kAhead, fetch_parts);
}

}  // namespace

Plan::Plan(Rule rule, const std::vector<std::vector<at::Tensor>>& groups)
    : rule_(rule), group_count_(groups.size()) {
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& param : groups[group]) {
      entries_.emplace_back(param, group);
      cpu_count_ += param.is_cpu() ? 1 : 0;
    }
  }
  shares_memory_ = any_share_memory(entries_);
}

void Plan::set_state(size_t parameter, const ParameterState& state) {
  entries_.at(parameter).set_state(state);
  buckets_.reset();
}

std::optional<Outcome> Plan::check(const StepSettings& settings, CpuPass* cpu) {
  TORCH_CHECK_VALUE(settings.groups.size() == group_count_, "crosslane.capture_optimizer: got ",
                    settings.groups.size(), " groups of options for ", group_count_);
  const char* obstacle = shares_memory_ ? "two parameters share memory" : nullptr;
  std::vector<int64_t> lacking;
  bool must_read_found_inf = cpu_count_ > 0 || rule_ == Rule::kRmsprop;
  for (int64_t index = 0; index < std::ssize(entries_); ++index) {
    Entry& entry = entries_[index];
    fetch_ahead(entries_, index);
    if (!entry.param.holds()) {
      return Outcome{Kind::kStale, "a parameter's data was replaced or moved"};
    }
    if (!entry.step.holds() || !entry.compensation.holds() ||
        !std::ranges::all_of(entry.slots, &Guarded::holds)) {
      return Outcome{Kind::kStale, "a state tensor's data was replaced or moved"};
    }
    const at::Tensor& grad = entry.grad();
    if (!grad.defined() || obstacle != nullptr) {
      continue;
    }
    obstacle =
        entry.obstacle != nullptr ? entry.obstacle : gradient_obstacle(entry.param.tensor(), grad);
    const Options& options = settings.groups[entry.group].options;
    const auto in_use = slots_in_use(rule_, options);
    bool complete = !counts_steps(rule_) || entry.step.defined();
    for (size_t slot = 0; slot < kStateSlots; ++slot) {
      complete = complete && (!in_use[slot] || entry.slots[slot].defined());
    }
    if (!complete) {
      lacking.push_back(index);
      // SGD's first momentum is not dampened, so it matters which step is the first.
      must_read_found_inf = must_read_found_inf || options.dampening != 0;
    } else if (cpu != nullptr && obstacle == nullptr && grad.is_cpu()) {
      cpu->add(entry);
    }
  }
  if (obstacle != nullptr) {
    for (const Entry& entry : entries_) {
      if (entry.grad().defined()) {
        check_not_freed(entry);
      }
    }
    return Outcome{Kind::kUnsupported, obstacle};
  }
  // Only the fused kernels can skip a step on the device. A step skipped here makes no state.
  const at::Tensor& found_inf = settings.found_inf;
  if (found_inf.defined() && must_read_found_inf && found_inf.item<double>() != 0) {
    Outcome skipped{Kind::kDone};
    if (settings.max_grad_norm) {
      skipped.grad_norm = at::full({}, std::numeric_limits<float>::infinity(), at::kFloat);
    }
    return skipped;
  }
  if (!lacking.empty()) {
    return Outcome{Kind::kNeedsState, "a parameter's state is incomplete", std::move(lacking)};
  }
  return std::nullopt;
}

void Plan::fill_buckets() {
  std::map<std::tuple<size_t, c10::DeviceIndex, at::ScalarType>, std::vector<Entry*>> members;
  for (Entry& entry : entries_) {
    if (const at::Tensor& param = entry.param.tensor(); !param.is_cpu()) {
      members[{entry.group, param.device().index(), param.scalar_type()}].push_back(&entry);
    }
  }
  std::vector<Bucket>& buckets = buckets_.emplace();
  for (auto& [kind, entries] : members) {
    buckets.emplace_back(rule_, std::move(entries));
  }
}

Outcome Plan::step(const StepSettings& settings) {
  const at::NoGradGuard no_grad;
  CpuPass cpu(rule_, settings.groups, cpu_count_);
  // An update may copy its gradient, which must be unscaled by then.
  if (auto early = check(settings, settings.grad_scale.defined() ? nullptr : &cpu)) {
    return std::move(*early);
  }
  if (!buckets_) {
    fill_buckets();
  }
  TORCH_INTERNAL_ASSERT(buckets_.has_value());

  if (settings.grad_scale.defined()) {
    std::vector<at::Tensor> grads;
    for (const Entry& entry : entries_) {
      if (const at::Tensor& grad = entry.grad(); grad.defined()) {
        grads.push_back(grad);
      }
    }
    scale_all(grads, settings.grad_scale.reshape({}).reciprocal());
    for (Entry& entry : entries_) {
      if (const at::Tensor& param = entry.param.tensor();
          param.is_cpu() && param.grad().defined()) {
        cpu.add(entry);
      }
    }
  }

  Outcome done{Kind::kDone};
  double cpu_factor = 1;
  if (const auto max_norm = settings.max_grad_norm) {
    std::vector<at::Tensor> device_grads;
    for (const Bucket& bucket : *buckets_) {
      std::ranges::move(bucket.grads(), std::back_inserter(device_grads));
    }
    const double cpu_norm = std::sqrt(cpu.sum_grad_squares());
    done.grad_norm =
        device_grads.empty()
            ? at::scalar_tensor(cpu_norm, cpu.any_double() ? at::kDouble : at::kFloat)
            : global_norm(device_grads, cpu.empty() ? std::nullopt : std::optional(cpu_norm));
    const at::Tensor factor = clip_factor(done.grad_norm, *max_norm);
    scale_all(device_grads, factor);
    cpu_factor = cpu.empty() ? 1 : factor.item<double>();
  }
  // The accelerators' work is only queued, and so runs side by side with the CPU's.
  for (Bucket& bucket : *buckets_) {
    bucket.run(settings.groups[bucket.first().group], settings.found_inf);
  }
  cpu.run(cpu_factor);
  return done;
}

}  // namespace crosslane::optimizer
