// All that we use of functorch, whose headers are private and change between versions.
#pragma once

#include <ATen/core/Tensor.h>

namespace crosslane::functorch {

/// How many torch.func transforms, our own vmap layers among them, are active on this thread.
size_t depth();
bool innermost_is_functionalize();

bool is_wrapped(const at::Tensor& tensor);
/// The tensor under every transform's wrapper.
const at::Tensor& unwrapped(const at::Tensor& tensor);

/// A vmap over dimension 0, in which each slice draws its own random numbers.
class VmapLayer {
 public:
  explicit VmapLayer(c10::SymInt size);
  ~VmapLayer();
  VmapLayer(const VmapLayer&) = delete;
  VmapLayer& operator=(const VmapLayer&) = delete;

  const c10::SymInt& size() const { return size_; }
  at::Tensor slices_of(const at::Tensor& batch) const;
  bool is_sliced(const at::Tensor& tensor) const;
  /// The values of all slices along dimension 0. It may be a view, and may be expanded.
  at::Tensor batch_of(const at::Tensor& tensor) const;

 private:
  c10::SymInt size_;
  int64_t level_;
};

}  // namespace crosslane::functorch
