#include <ATen/Parallel.h>

#include "core/instruction_set.h"
#include "core/torch_private.h"
#include "optimizer/passes.h"

namespace crosslane::optimizer {
namespace {

double increment(const Guarded& step) {
  step.note_write();
  if (step.dtype() == at::kFloat) {
    return *static_cast<float*>(step.address()) += 1;
  }
  return *static_cast<double*>(step.address()) += 1;
}

/// A small tensor ends before the processor has noticed that it is being read in order.
void fetch_start_of(const CpuJob& job) {
  constexpr int64_t kBytes = 1024;
  constexpr int64_t kCacheLine = 64;
  const int64_t bytes =
      std::min(kBytes, job.size * static_cast<int64_t>(c10::elementSize(job.type)));
  for (const void* start :
       std::array<const void*, 4>{job.param, job.grad, job.state[0], job.state[1]}) {
    for (int64_t offset = 0; start != nullptr && offset < bytes; offset += kCacheLine) {
      __builtin_prefetch(static_cast<const char*>(start) + offset);
    }
  }
}

}  // namespace

CpuPass::CpuPass(Rule rule, std::span<const Group> groups, size_t capacity)
    : rule_(rule), groups_(groups.begin(), groups.end()) {
  jobs_.reserve(capacity);
  entries_.reserve(capacity);
  ends_.reserve(capacity);
}

void CpuPass::add(Entry& entry) {
  any_double_ |= entry.param.dtype() == at::kDouble;
  Group& group = groups_[entry.group];
  if (group.lr.defined()) {
    group.options.lr = std::exchange(group.lr, {}).item<double>();
  }
  const Options& options = group.options;
  const auto in_use = slots_in_use(rule_, options);
  const at::Tensor& grad = entry.grad();
  CpuJob job{grad.scalar_type(),
             grad.numel(),
             entry.param.address(),
             nullptr,
             {},
             &options,
             options.lr,
             1,
             entry.first_momentum};
  if (entry.lies_alike && entry.param.has_layout_of(grad)) {
    job.grad = grad.const_data_ptr();
    job.compensation = entry.compensation.address();
    for (size_t slot = 0; slot < kStateSlots; ++slot) {
      job.state[slot] = in_use[slot] ? entry.slots[slot].address() : nullptr;
    }
  } else {
    const Operands& operands = copies_.emplace_back(entry, in_use);
    job.param = operands.param.mutable_data_ptr();
    job.grad = operands.grad.const_data_ptr();
    job.compensation =
        operands.compensation.defined() ? operands.compensation.mutable_data_ptr() : nullptr;
    for (size_t slot = 0; slot < kStateSlots; ++slot) {
      job.state[slot] = in_use[slot] ? operands.slots[slot].mutable_data_ptr() : nullptr;
    }
  }
  ends_.push_back((ends_.empty() ? 0 : ends_.back()) + job.size);
  jobs_.push_back(job);
  entries_.push_back(&entry);
}

template <typename Visit>
void CpuPass::for_each_part(int64_t begin, int64_t end, const Visit& visit) const {
  for (size_t index = std::ranges::upper_bound(ends_, begin) - ends_.begin(); begin < end;
       ++index) {
    const int64_t start = ends_[index] - jobs_[index].size;
    const int64_t stop = std::min(end, ends_[index]);
    if (index + 1 < jobs_.size()) {
      fetch_start_of(jobs_[index + 1]);
    }
    visit(jobs_[index], begin - start, stop - start);
    begin = stop;
  }
}

double CpuPass::sum_grad_squares() const {
  const auto kernel = CROSSLANE_FASTEST(optimizer, sum_grad_squares);
  return at::parallel_reduce(
      0, empty() ? 0 : ends_.back(), torch_private::GRAIN_SIZE, 0.0,
      [&](int64_t begin, int64_t end, double sum) {
        for_each_part(begin, end, [&](const CpuJob& job, int64_t from, int64_t to) {
          sum += kernel(job, from, to);
        });
        return sum;
      },
      std::plus<>());
}

void CpuPass::count_step(CpuJob& job, const Entry& entry) {
  const double step = increment(entry.step);
  const Options& options = *job.options;
  // The last power is reused: it costs as much as updating a small tensor, and rarely changes.
  if (last_counted_ != nullptr && last_counted_->options == job.options && last_step_ == step) {
    job.step_size = last_counted_->step_size;
    job.variance_correction = last_counted_->variance_correction;
  } else if (rule_ == Rule::kAdam) {
    job.step_size = options.lr / (1 - std::pow(options.beta1, step));
    job.variance_correction = 1 / std::sqrt(1 - std::pow(options.beta2, step));
  } else if (rule_ == Rule::kAdagrad) {
    job.step_size = options.lr / (1 + (step - 1) * options.lr_decay);
  }
  last_counted_ = &job;
  last_step_ = step;
}

void CpuPass::run(double grad_factor) {
  for (size_t index = 0; index < jobs_.size(); ++index) {
    Entry& entry = *entries_[index];
    const auto in_use = slots_in_use(rule_, *jobs_[index].options);
    if (counts_steps(rule_)) {
      count_step(jobs_[index], entry);
    }
    entry.param.note_write();
    entry.compensation.note_write();
    for (size_t slot = 0; slot < kStateSlots; ++slot) {
      if (in_use[slot]) {
        entry.slots[slot].note_write();
      }
    }
    entry.first_momentum = false;
  }
  const auto kernel = CROSSLANE_FASTEST(optimizer, update);
  at::parallel_for(0, empty() ? 0 : ends_.back(), torch_private::GRAIN_SIZE,
                   [&](int64_t begin, int64_t end) {
                     for_each_part(begin, end, [&](const CpuJob& job, int64_t from, int64_t to) {
                       kernel(rule_, job, grad_factor, from, to);
                     });
                   });
  for (const Operands& operands : copies_) {
    operands.write_back();
  }
}

}  // namespace crosslane::optimizer
