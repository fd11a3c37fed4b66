#include "core/functorch.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/functorch/TensorWrapper.h>

namespace crosslane::functorch {

namespace ft = at::functorch;

size_t depth() {
  return ft::getDynamicLayerStack().size();
}

bool innermost_is_functionalize() {
  const auto& layers = ft::getDynamicLayerStack();
  return !layers.empty() && layers.back().key() == ft::TransformType::Functionalize;
}

bool is_wrapped(const at::Tensor& tensor) {
  return &unwrapped(tensor) != &tensor;
}

const at::Tensor& unwrapped(const at::Tensor& tensor) {
  if (const auto* batched = ft::maybeGetBatchedImpl(tensor)) {
    return unwrapped(batched->value());
  }
  if (const auto* wrapper = ft::maybeGetTensorWrapper(tensor)) {
    return unwrapped(wrapper->value());
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): a copy would add an owner.
}

VmapLayer::VmapLayer(c10::SymInt size)
    : size_(std::move(size)),
      level_(ft::initAndPushDynamicLayer(ft::TransformType::Vmap, size_,
                                         ft::RandomnessType::Different)) {}

VmapLayer::~VmapLayer() {
  ft::popDynamicLayerAndDeleteMetadata();
}

at::Tensor VmapLayer::slices_of(const at::Tensor& batch) const {
  return ft::addBatchDim(batch, 0, level_);
}

bool VmapLayer::is_sliced(const at::Tensor& tensor) const {
  return ft::isBatchedAtLevel(tensor, level_);
}

at::Tensor VmapLayer::batch_of(const at::Tensor& tensor) const {
  auto [batch, dim] = ft::unwrapTensorAtLevel(tensor, level_);
  if (dim) {
    return *dim == 0 ? batch : batch.movedim(*dim, 0);
  }
  std::vector<c10::SymInt> sizes = batch.sym_sizes().vec();
  sizes.insert(sizes.begin(), size_);
  return batch.expand_symint(sizes);
}

}  // namespace crosslane::functorch
