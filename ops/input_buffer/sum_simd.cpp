#include <ATen/Dispatch.h>
#include <unistd.h>

#include "core/wide_vector.h"
#include "input_buffer/sum.h"

namespace crosslane::sum::CPU_CAPABILITY {
namespace {

constexpr size_t kMostAtOnce = 12;
constexpr int64_t kBlockBytes = 8192;
constexpr size_t kBytesAhead = 1024;
constexpr size_t kCacheLine = 64;

/// Large tensors all begin at the same place in a page, and so compete for the few ways of the
/// first-level cache. Three ways are left for the sums, the output and the stack.
size_t inputs_at_once() {
  static const auto count =
      std::clamp<int64_t>(sysconf(_SC_LEVEL1_DCACHE_ASSOC) - 3, 4, kMostAtOnce);
  return count;
}

/// Adds `kCount` inputs to the sums so far, if there are any, and stores to `output` if it is set.
/// The count is fixed to unroll the loads: one load in a loop over the inputs is much slower.
template <typename T, size_t kCount>
void add_block(const void* const* inputs, int64_t begin, int64_t size, bool is_first,
               at::opmath_type<T>* sums, T* output) {
  using Vectors = WideVectors<T>;
  using Sums = WideVectors<at::opmath_type<T>>;
  std::array<const T*, kCount> from{};
  for (size_t input = 0; input < kCount; ++input) {
    from[input] = static_cast<const T*>(inputs[input]) + begin;
  }
  for (int64_t index = 0; index < size; index += Vectors::kSize) {
    // The processor's own prefetching stops at the end of each page.
    for (const T* input : from) {
      for (size_t line = 0; line < Vectors::kSize * sizeof(T); line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(input + index) + kBytesAhead + line);
      }
    }
    auto total = Vectors::load(from[0] + index);
    if (!is_first) {
      const auto before = Sums::load(sums + index);
      total = {before[0] + total[0], before[1] + total[1]};
    }
    for (size_t input = 1; input < kCount; ++input) {
      const auto term = Vectors::load(from[input] + index);
      total = {total[0] + term[0], total[1] + term[1]};
    }
    if (output != nullptr) {
      Vectors::store(total, output + begin + index);
    } else {
      Sums::store(total, sums + index);
    }
  }
}

template <typename T>
void sum_range(c10::ArrayRef<const void*> inputs, T* output, int64_t begin, int64_t end) {
  using Wide = at::opmath_type<T>;
  constexpr int64_t kRun = WideVectors<T>::kSize;
  constexpr int64_t kBlock = kBlockBytes / sizeof(Wide);
  constexpr auto kAdders = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{add_block<T, kIndex + 1>...};
  }(std::make_index_sequence<kMostAtOnce>());
  const size_t at_once = inputs_at_once();
  alignas(64) std::array<Wide, kBlock> sums;  // NOLINT(*-member-init)
  int64_t index = begin;
  while (const int64_t size = std::min(kBlock, (end - index) / kRun * kRun)) {
    for (size_t first = 0; first < inputs.size(); first += at_once) {
      const size_t count = std::min(at_once, inputs.size() - first);
      kAdders[count - 1](&inputs[first], index, size, first == 0, sums.data(),
                         first + count == inputs.size() ? output : nullptr);
    }
    index += size;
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
