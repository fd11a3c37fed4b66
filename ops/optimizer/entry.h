#pragma once

#include <ATen/core/Tensor.h>

#include "core/torch_private.h"
#include "optimizer/rule.h"

namespace crosslane::optimizer {

/// A tensor, and the address of its data at the capture. The address may be used only while
/// `holds()` is true.
class Guarded {
 public:
  Guarded() = default;
  explicit Guarded(at::Tensor tensor);

  const at::Tensor& tensor() const { return tensor_; }
  bool defined() const { return tensor_.defined(); }
  caffe2::TypeMeta dtype() const { return dtype_; }
  void* address() const { return address_; }
  /// False after `.data` was replaced or moved, or the storage resized.
  bool holds() const { return !tensor_.defined() || is_in_place(); }
  /// Counts a write through the address.
  void note_write() const {
    if (version_.enabled()) {
      version_.bump();
    }
  }
  bool has_layout_of(const at::Tensor& other) const;

 private:
  bool is_in_place() const;

  at::Tensor tensor_;
  mutable torch_private::VersionCounter version_{torch_private::VersionCounter::DISABLED};
  c10::DispatchKeySet keys_;
  void* address_ = nullptr;
  size_t storage_bytes_ = 0;
  /// Compared too, as an empty tensor has the same address on every device.
  c10::Device device_ = c10::kCPU;
  caffe2::TypeMeta dtype_;
  /// The sizes, and then the strides.
  c10::SmallVector<int64_t, 4> layout_;
};

struct ParameterState {
  std::array<at::Tensor, kStateSlots> slots{};
  at::Tensor step{};
  bool first_momentum = false;
  /// What rounding has taken from a half-precision parameter so far, if that is kept.
  at::Tensor compensation{};
};

/// A row of the plan.
struct Entry {
  Entry(const at::Tensor& parameter, size_t group_index);

  void set_state(const ParameterState& given);
  /// As `param.grad()`, without its three calls into libtorch.
  const at::Tensor& grad() const {
    const auto* meta = torch_private::autograd_meta(param.tensor());
    return meta != nullptr ? meta->grad_ : param.tensor().grad();
  }

  Guarded param;
  size_t group;
  std::array<Guarded, kStateSlots> slots;
  Guarded step;
  Guarded compensation;
  bool first_momentum = false;
  /// The parameter and its state fill their memory, in the same order.
  bool lies_alike = false;
  /// Why there is no fast path for it; null if there is.
  const char* obstacle = nullptr;
};

/// An entry's tensors for one step, all laid out alike. Those that are not are copied.
class Operands {
 public:
  Operands(const Entry& entry, const std::array<bool, kStateSlots>& in_use);

  /// Makes all of them float32, with the compensation added to the parameter.
  void widen();
  /// Copies the results to where they belong.
  void write_back() const;

  at::Tensor param;
  at::Tensor grad;
  std::array<at::Tensor, kStateSlots> slots;
  at::Tensor compensation;

 private:
  const Entry* entry_;
};

/// Whether a tensor is ordinary dense memory, and no subclass, sparse tensor or lazy view.
bool is_plain_dense(const at::Tensor& tensor);

/// In float32. A compensation of more than a last bit is of a value that was overwritten since.
at::Tensor load_compensated(const at::Tensor& param, const at::Tensor& compensation);
/// Rounds `exact` into the parameter, and keeps what is lost.
void store_compensated(const at::Tensor& exact, const at::Tensor& param,
                       const at::Tensor& compensation);

/// Refuses an entry, or its gradient, whose storage was freed. The stock step would crash on it.
void check_not_freed(const Entry& entry);

}  // namespace crosslane::optimizer
