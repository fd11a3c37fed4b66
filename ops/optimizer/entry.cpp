#include "optimizer/entry.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include "core/torch_private.h"

namespace crosslane::optimizer {
namespace {

/// Asking for a pointer to write through also gives a lazy clone memory of its own.
void* address_of(const at::Tensor& tensor) {
  return torch_private::storage_initialized(tensor) ? tensor.mutable_data_ptr() : nullptr;
}

const char* find_obstacle(const Entry& entry) {
  const at::Tensor& param = entry.param.tensor();
  const at::ScalarType type = param.scalar_type();
  if (!is_plain_dense(param)) {
    return "a parameter is not a plain dense tensor with data";
  }
  if (type != at::kFloat && type != at::kDouble && type != at::kHalf && type != at::kBFloat16) {
    return "a parameter is not float32, float64, float16 or bfloat16";
  }
  if (at::has_internal_overlap(param) == at::MemOverlap::Yes || param.is_inference()) {
    return "a parameter is expanded, or was made in inference mode";
  }
  for (const Guarded* slot :
       {&entry.slots[0], &entry.slots[1], &entry.slots[2], &entry.compensation}) {
    const at::Tensor& state = slot->tensor();
    if (state.defined() && (!is_plain_dense(state) || state.sizes() != param.sizes() ||
                            state.dtype() != param.dtype() || state.device() != param.device() ||
                            at::has_internal_overlap(state) == at::MemOverlap::Yes)) {
      return "a parameter's state differs from it in shape, dtype, layout or device";
    }
  }
  const at::Tensor& step = entry.step.tensor();
  if (step.defined() &&
      (!is_plain_dense(step) || step.numel() != 1 || step.device() != param.device() ||
       (step.scalar_type() != at::kFloat &&
        (step.scalar_type() != at::kDouble || !step.is_cpu())))) {
    return "a step counter is not one float on its parameter's device";
  }
  return nullptr;
}

bool is_dense_by_type(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kLazy({DispatchKey::Python, DispatchKey::Functionalize,
                                       DispatchKey::Negative, DispatchKey::ZeroTensor,
                                       DispatchKey::NestedTensor});
  return !tensor.key_set().has_any(kLazy) && tensor.layout() == at::kStrided && !tensor.is_meta() &&
         tensor.has_storage();
}

}  // namespace

bool is_plain_dense(const at::Tensor& tensor) {
  return is_dense_by_type(tensor) && torch_private::storage_initialized(tensor);
}

void check_not_freed(const Entry& entry) {
  const auto check = [](const at::Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || !is_dense_by_type(tensor) || is_plain_dense(tensor),
                "crosslane.capture_optimizer: the storage of a tensor of shape ", tensor.sizes(),
                " has been freed; resize the storage back before the step");
  };
  check(entry.param.tensor());
  check(entry.grad());
  check(entry.step.tensor());
  check(entry.compensation.tensor());
  for (const Guarded& slot : entry.slots) {
    check(slot.tensor());
  }
}

Guarded::Guarded(at::Tensor tensor) : tensor_(std::move(tensor)) {
  if (tensor_.defined() && is_plain_dense(tensor_)) {
    storage_bytes_ = tensor_.storage().nbytes();
    const size_t needed = torch_private::computeStorageNbytes(
        tensor_.sizes(), tensor_.strides(), tensor_.itemsize(), tensor_.storage_offset());
    TORCH_CHECK(needed <= storage_bytes_, "crosslane.capture_optimizer: a tensor of shape ",
                tensor_.sizes(), " needs ", needed, " bytes but its storage has ", storage_bytes_,
                "; resize the storage back before the step");
    address_ = address_of(tensor_);
    version_ = torch_private::version_counter(tensor_);
    keys_ = tensor_.key_set();
    device_ = tensor_.device();
    dtype_ = tensor_.dtype();
    layout_.append(tensor_.sizes().begin(), tensor_.sizes().end());
    layout_.append(tensor_.strides().begin(), tensor_.strides().end());
  }
}

bool Guarded::has_layout_of(const at::Tensor& other) const {
  const at::IntArrayRef sizes = other.sizes();
  const at::IntArrayRef strides = other.strides();
  if (other.dtype() != dtype_ || 2 * sizes.size() != layout_.size()) {
    return false;
  }
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != layout_[dim] ||
        (strides[dim] != layout_[sizes.size() + dim] && sizes[dim] > 1)) {
      return false;
    }
  }
  return true;
}

bool Guarded::is_in_place() const {
  if (dtype_ == caffe2::TypeMeta()) {
    return !is_plain_dense(tensor_);  // It was no plain tensor at the capture either.
  }
  // With the same keys it is as plain as it was, and so has a storage.
  if (tensor_.key_set() != keys_ || tensor_.device() != device_ || !has_layout_of(tensor_)) {
    return false;
  }
  const c10::Storage& storage = tensor_.storage();
  char* const start = static_cast<char*>(storage.mutable_data());
  return storage.nbytes() == storage_bytes_ &&
         (address_ == nullptr || start + tensor_.storage_offset() * dtype_.itemsize() == address_);
}

Entry::Entry(const at::Tensor& parameter, size_t group_index)
    : param(parameter), group(group_index) {
  set_state({});
}

void Entry::set_state(const ParameterState& given) {
  for (size_t slot = 0; slot < kStateSlots; ++slot) {
    slots[slot] = Guarded(given.slots[slot]);
  }
  step = Guarded(given.step);
  compensation = Guarded(given.compensation);
  first_momentum = given.first_momentum;
  obstacle = find_obstacle(*this);
  lies_alike = obstacle == nullptr && param.tensor().is_non_overlapping_and_dense() &&
               (!compensation.defined() || param.has_layout_of(compensation.tensor())) &&
               std::ranges::all_of(slots, [&](const Guarded& slot) {
                 return !slot.defined() || param.has_layout_of(slot.tensor());
               });
}

Operands::Operands(const Entry& entry, const std::array<bool, kStateSlots>& in_use)
    : param(entry.param.tensor()), grad(param.grad()), entry_(&entry) {
  if (!param.is_non_overlapping_and_dense()) {
    param = param.contiguous();
  }
  const auto like_param = [&](const at::Tensor& tensor) {
    return tensor.strides() == param.strides()
               ? tensor
               : at::empty_strided(param.sizes(), param.strides(), param.options()).copy_(tensor);
  };
  grad = like_param(grad);
  if (entry.compensation.defined()) {
    compensation = like_param(entry.compensation.tensor());
  }
  for (size_t slot = 0; slot < kStateSlots; ++slot) {
    if (in_use[slot]) {
      slots[slot] = like_param(entry.slots[slot].tensor());
    }
  }
}

void Operands::widen() {
  param = load_compensated(param, std::exchange(compensation, {}));
  for (at::Tensor* tensor : {&grad, &slots[0], &slots[1], &slots[2]}) {
    *tensor = tensor->defined() ? tensor->to(at::kFloat) : *tensor;
  }
}

at::Tensor load_compensated(const at::Tensor& param, const at::Tensor& compensation) {
  const double epsilon = param.scalar_type() == at::kHalf
                             ? static_cast<double>(std::numeric_limits<at::Half>::epsilon())
                             : static_cast<double>(std::numeric_limits<at::BFloat16>::epsilon());
  at::Tensor exact = param.to(at::kFloat);
  return exact.add_(at::where(compensation.abs() <= exact.abs().mul_(epsilon), compensation, 0));
}

void store_compensated(const at::Tensor& exact, const at::Tensor& param,
                       const at::Tensor& compensation) {
  param.copy_(exact);
  compensation.copy_(exact.sub(param).nan_to_num_(0, 0, 0));
}

void Operands::write_back() const {
  const auto put = [](const at::Tensor& result, const Guarded& place) {
    if (result.defined() && !result.is_same(place.tensor())) {
      place.tensor().copy_(result);
    }
  };
  if (param.dtype() == entry_->param.tensor().dtype()) {
    put(param, entry_->param);
    put(compensation, entry_->compensation);
  } else {
    store_compensated(param, entry_->param.tensor(), entry_->compensation.tensor());
  }
  for (size_t slot = 0; slot < kStateSlots; ++slot) {
    put(slots[slot], entry_->slots[slot]);
  }
}

}  // namespace crosslane::optimizer
