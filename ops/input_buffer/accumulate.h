// The kernels of accumulate and fan_out, each of which is the other's backward.
#pragma once

#include <crosslane/input_buffer.h>

namespace crosslane::kernels {

void check_accumulate(at::TensorList tensors);
at::Tensor accumulate(at::TensorList tensors);
at::Tensor accumulate_shape(at::TensorList tensors);
at::Tensor accumulate_inline(at::TensorList tensors);
at::Tensor accumulate_autograd(at::TensorList tensors);

void check_fan_out(int64_t n);
std::vector<at::Tensor> fan_out(const at::Tensor& tensor, int64_t n);
std::vector<at::Tensor> fan_out_view(const at::Tensor& tensor, int64_t n);
std::vector<at::Tensor> fan_out_autograd(const at::Tensor& tensor, int64_t n);

}  // namespace crosslane::kernels
