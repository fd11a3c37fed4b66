#include <ATen/Dispatch.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "input_buffer/sum.h"

namespace crosslane::sum::cuda {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kMaxBlocks = 65535;

struct Inputs {
  const void* pointers[kMaxInputs];
  size_t count;
};

// __grid_constant__ lets the threads index the argument in place, and not each copy it.
template <typename T>
__global__ void sum_kernel(const __grid_constant__ Inputs inputs, T* output, int64_t size) {
  const int64_t stride = int64_t{blockDim.x} * gridDim.x;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < size;
       index += stride) {
    output[index] = element<T>(inputs.pointers, inputs.count, index);
  }
}

}  // namespace

void run(c10::ScalarType type, c10::ArrayRef<const void*> inputs, void* output, int64_t size) {
  Inputs table{};
  std::copy(inputs.begin(), inputs.end(), table.pointers);
  table.count = inputs.size();
  const auto blocks = static_cast<unsigned>(std::min((size + kThreads - 1) / kThreads, kMaxBlocks));
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "accumulate", [&] {
    sum_kernel<<<blocks, kThreads, 0, stream>>>(table, static_cast<scalar_t*>(output), size);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace crosslane::sum::cuda
