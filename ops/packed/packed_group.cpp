#include <ATen/ATen.h>
#include <crosslane/input_buffer.h>
#include <crosslane/packed_variable.h>

#include <cstring>
#include <map>

#include "core/plain.h"
#include "core/streams.h"
#include "core/torch_private.h"
#include "core/write_counts.h"
#include "packed/collectives.h"

namespace crosslane {
namespace {

/// For each lane, a tensor of each of some variables.
using ByLane = std::vector<std::vector<at::Tensor>>;

constexpr size_t kLargestCoalesced = 1 << 18;
constexpr size_t kBucketBytes = 1 << 24;

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_meta() && !tensor.is_nested() &&
         are_plain(tensor) && torch_private::storage_initialized(tensor);
}

bool is_small(const at::Tensor& tensor) {
  return tensor.defined() && is_dense(tensor) && tensor.is_contiguous() && !tensor.is_conj() &&
         !tensor.is_neg() && !tensor.is_inference() && tensor.nbytes() <= kLargestCoalesced;
}

void hand_over_all(at::TensorList tensors, c10::Stream from, c10::Stream to) {
  if (from != to && has_streams(to.device())) {
    StreamMark(from).block(to);
    for (const at::Tensor& tensor : tensors) {
      record_stream(tensor.storage(), to);
    }
  }
}

/// For each variable, whether a part of it lies in the same memory as any other part.
template <typename Part>
std::vector<bool> find_shared(const std::vector<PackedVariable>& variables, const Part& part_of) {
  struct Span {
    const char* begin;
    const char* end;
    size_t variable;
  };
  std::vector<Span> spans;
  spans.reserve(variables.size() * variables[0].components().size());
  for (size_t index = 0; index < variables.size(); ++index) {
    for (const at::Tensor& component : variables[index].components()) {
      if (const at::Tensor& part = part_of(component); part.defined() && is_dense(part)) {
        const auto* memory = static_cast<const char*>(part.storage().data());
        const char* begin = memory + part.storage_offset() * part.itemsize();
        spans.push_back(
            {begin, part.is_contiguous() ? begin + part.nbytes() : memory + part.storage().nbytes(),
             index});
      }
    }
  }
  std::ranges::sort(spans, {}, &Span::begin);
  std::vector<bool> shared(variables.size());
  const Span* farthest = spans.data();
  for (const Span& span : spans) {
    if (&span != farthest && span.begin < farthest->end) {
      shared[span.variable] = shared[farthest->variable] = true;
    }
    farthest = span.end > farthest->end ? &span : farthest;
  }
  return shared;
}

template <typename Part>
bool suits_a_bucket(const PackedVariable& variable, const Part& part_of) {
  const std::vector<at::Tensor>& components = variable.components();
  const at::Tensor& first = part_of(components[0]);
  bool suits = true;
  for (size_t lane = 0; suits && lane < components.size(); ++lane) {
    const at::Tensor& part = part_of(components[lane]);
    suits = is_small(part) && part.dtype() == first.dtype() && part.sizes() == first.sizes() &&
            part.device() == variable.devices()[lane].device() &&
            (part.is_same(components[lane]) || !part.requires_grad());
  }
  return suits;
}

/// Calls `together` on buckets of one dtype, on the current streams, and `alone` on each variable
/// that does not suit one, once all of those have passed `check`. `part_of` gives the tensor that
/// is meant of a component.
template <typename Part, typename Together, typename Check, typename Alone>
void in_buckets(const std::vector<PackedVariable>& variables, const Part& part_of,
                const Together& together, const Check& check, const Alone& alone) {
  const at::NoGradGuard no_grad;
  const torch_private::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const std::vector<Lane>& lanes = variables[0].devices();
  const auto run = [&](const ByLane& bucket) {
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      hand_over_all(bucket[lane], lanes[lane].stream(), current_stream(lanes[lane].device()));
    }
    together(bucket);
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      hand_over_all(bucket[lane], current_stream(lanes[lane].device()), lanes[lane].stream());
    }
  };
  std::map<at::ScalarType, std::pair<ByLane, size_t>> open;
  std::vector<bool> is_alone = find_shared(variables, part_of);
  for (size_t index = 0; index < variables.size(); ++index) {
    if (is_alone[index] || !suits_a_bucket(variables[index], part_of)) {
      is_alone[index] = true;
      check(variables[index]);
    }
  }
  for (size_t index = 0; index < variables.size(); ++index) {
    if (is_alone[index]) {
      alone(variables[index]);
      continue;
    }
    const std::vector<at::Tensor>& components = variables[index].components();
    const at::Tensor& first = part_of(components[0]);
    auto& [bucket, bytes] = open[first.scalar_type()];
    bucket.resize(lanes.size());
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      bucket[lane].push_back(part_of(components[lane]));
    }
    bytes += first.nbytes();
    if (bytes >= kBucketBytes) {
      run(std::exchange(bucket, {}));
      bytes = 0;
    }
  }
  for (const auto& [type, rest] : open) {
    if (!rest.first.empty()) {
      run(rest.first);
    }
  }
}

/// The CPU's own kernels would take longer to begin than to copy.
void copy_on_host(const at::Tensor& target, const void* source) {
  if (target.numel() > 0) {
    std::memcpy(target.mutable_data_ptr(), source, target.nbytes());
  }
  note_write(target);
}

void fill_from(at::TensorList targets, const at::Tensor& flat) {
  const at::Tensor here = flat.to(targets[0].device());
  if (!here.is_cpu()) {
    torch_private::_foreach_copy_(targets, at::unflatten_dense_tensors(here, targets));
    return;
  }
  const auto* next = static_cast<const char*>(here.const_data_ptr());
  for (const at::Tensor& target : targets) {
    copy_on_host(target, next);
    next += target.nbytes();
  }
}

at::Tensor sum_of(const ByLane& bucket) {
  const c10::Device home = bucket[0][0].device();
  return accumulate(
      c10::fmap(bucket, [&](const auto& own) { return at::flatten_dense_tensors(own).to(home); }));
}

at::Tensor itself(const at::Tensor& component) {
  return component;
}

}  // namespace

PackedGroup::PackedGroup(std::vector<PackedVariable> variables) : variables_(std::move(variables)) {
  TORCH_CHECK_VALUE(!variables_.empty(),
                    "crosslane.PackedGroup: variables is empty; pass at least one");
  std::unordered_map<torch_private::TensorId, const PackedVariable*> holders;
  for (const PackedVariable& variable : variables_) {
    TORCH_CHECK_VALUE(variable.devices() == variables_[0].devices(), "crosslane.PackedGroup: '",
                      variable.name(), "' is on other lanes than '", variables_[0].name(),
                      "'; give it a group of its own");
    TORCH_CHECK_VALUE(variable.is_initialized(), "crosslane.PackedGroup: '", variable.name(),
                      "' has a component on the meta device, which has no data");
    for (const at::Tensor& component : variable.components()) {
      TORCH_CHECK_VALUE(
          holders.emplace(torch_private::id_of(component), &variable).first->second == &variable,
          "crosslane.PackedGroup: a component of '", variable.name(),
          "' is in the group twice; leave one out");
    }
  }
}

const PackedGroup& PackedGroup::broadcast(const Lane& source) const {
  variables_[0].get_var_on_device(source);  // Refuses a lane that it does not have.
  const std::vector<Lane>& lanes = variables_[0].devices();
  const auto from = static_cast<size_t>(std::ranges::find(lanes, source) - lanes.begin());
  const auto together = [&](const ByLane& bucket) {
    at::Tensor flat;
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      if (lanes[lane].device() != source.device()) {
        flat = flat.defined() ? flat : at::flatten_dense_tensors(bucket[from]);
        fill_from(bucket[lane], flat);
      } else if (lane != from && !source.device().is_cpu()) {
        torch_private::_foreach_copy_(bucket[lane], bucket[from]);
      } else if (lane != from) {
        for (size_t index = 0; index < bucket[lane].size(); ++index) {
          copy_on_host(bucket[lane][index], bucket[from][index].const_data_ptr());
        }
      }
    }
  };
  const auto check = [&](const PackedVariable& one) {
    check_fillable(one, "broadcast", one.components()[from]);
  };
  in_buckets(variables_, itself, together, check,
             [&](const PackedVariable& one) { one.broadcast(source); });
  return *this;
}

const PackedGroup& PackedGroup::all_reduce() const {
  const auto together = [](const ByLane& bucket) {
    const at::Tensor total = sum_of(bucket);
    for (const std::vector<at::Tensor>& own : bucket) {
      fill_from(own, total);
    }
  };
  const auto check = [](const PackedVariable& one) { check_fillable(one, "all_reduce"); };
  in_buckets(variables_, itself, together, check,
             [](const PackedVariable& one) { one.all_reduce(); });
  return *this;
}

const PackedGroup& PackedGroup::reduce_grads() const {
  // In the gradients' own type, as a variable's method adds.
  const auto together = [](const ByLane& bucket) {
    at::Tensor total = at::flatten_dense_tensors(bucket[0]);
    for (size_t lane = 1; lane < bucket.size(); ++lane) {
      total = total + at::flatten_dense_tensors(bucket[lane]).to(total.device());
    }
    for (const std::vector<at::Tensor>& own : bucket) {
      fill_from(own, total);
    }
  };
  const auto grad_of = [](const at::Tensor& component) -> const at::Tensor& {
    return component.grad();
  };
  const auto check = [](const PackedVariable& one) { check_readable(one, "reduce_grads"); };
  in_buckets(variables_, grad_of, together, check,
             [](const PackedVariable& one) { one.reduce_grads(); });
  return *this;
}

}  // namespace crosslane
