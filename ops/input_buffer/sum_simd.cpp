#include <ATen/Dispatch.h>

#include "core/wide_vector.h"
#include "input_buffer/sum.h"

namespace crosslane::sum::CPU_CAPABILITY {
namespace {

template <typename T>
void sum_range(c10::ArrayRef<const void*> inputs, T* output, int64_t begin, int64_t end) {
  using Vectors = WideVectors<T>;
  int64_t index = begin;
  for (; index + Vectors::kSize <= end; index += Vectors::kSize) {
    auto total = Vectors::load(static_cast<const T*>(inputs[0]) + index);
    for (size_t input = 1; input < inputs.size(); ++input) {
      const auto term = Vectors::load(static_cast<const T*>(inputs[input]) + index);
      total[0] += term[0];
      total[1] += term[1];
    }
    Vectors::store(total, output + index);
  }
  for (; index < end; ++index) {
    output[index] = element<T>(inputs.data(), inputs.size(), index);
  }
}

}  // namespace

void run(c10::ScalarType type, c10::ArrayRef<const void*> inputs, void* output, int64_t begin,
         int64_t end) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "accumulate", [&] {
    sum_range(inputs, static_cast<scalar_t*>(output), begin, end);
  });
}

}  // namespace crosslane::sum::CPU_CAPABILITY
