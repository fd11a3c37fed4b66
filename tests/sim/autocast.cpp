// Autocast for the commonest ops, by CUDA's lists. All others run in their inputs' types.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "guard.h"

namespace crosslane::sim {
namespace {

enum class Precision { Lower, Float32 };

template <Precision precision>
void cast_and_run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const c10::ScalarType dtype =
      precision == Precision::Lower ? at::autocast::get_autocast_dtype(kSim) : c10::kFloat;
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); ++i) {
    if (c10::IValue& value = (*stack)[i]; value.isTensor()) {
      value = at::autocast::cached_cast(dtype, value.toTensor(), kSim);
    }
  }
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char* name : {"addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "convolution",
                           "linear", "matmul", "mm", "mv", "scaled_dot_product_attention"}) {
    library.impl(name,
                 torch::CppFunction::makeFromBoxedFunction<&cast_and_run<Precision::Lower>>());
  }
  for (const char* name :
       {"exp", "group_norm", "l1_loss", "layer_norm", "log", "log_softmax.int", "mse_loss",
        "nll_loss", "pow.Tensor_Scalar", "softmax.int", "sum", "sum.dim_IntList"}) {
    library.impl(name,
                 torch::CppFunction::makeFromBoxedFunction<&cast_and_run<Precision::Float32>>());
  }
}

}  // namespace
}  // namespace crosslane::sim
