// Loading any floating type into the vectors that its arithmetic is done in. For *_simd.cpp files.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <array>

namespace crosslane {
inline namespace CPU_CAPABILITY {

/// Two vectors of the wide type: one vector of a half type fills exactly that.
template <typename T>
struct WideVectors {
  using Wide = at::opmath_type<T>;
  using Vector = at::vec::Vectorized<Wide>;
  using Pair = std::array<Vector, 2>;
  static constexpr int64_t kSize = 2 * Vector::size();

  static Pair load(const T* source) {
    if constexpr (std::is_same_v<T, Wide>) {
      return {Vector::loadu(source), Vector::loadu(source + Vector::size())};
    } else {
      auto [low, high] = at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(source));
      return {low, high};
    }
  }

  static void store(const Pair& pair, T* target) {
    if constexpr (std::is_same_v<T, Wide>) {
      pair[0].store(target);
      pair[1].store(target + Vector::size());
    } else {
      at::vec::convert_from_float<T>(pair[0], pair[1]).store(target);
    }
  }
};

}  // namespace CPU_CAPABILITY
}  // namespace crosslane
