// Choosing among the builds of a *_simd.cpp file, at run time.
#pragma once

#include <ATen/Version.h>

namespace crosslane {

/// Follows ATen's own choice, and so the variable ATEN_CPU_CAPABILITY.
inline bool uses_avx2() {
#ifdef CROSSLANE_WITH_AVX2
  static const bool avx2 = at::get_cpu_capability().starts_with("AVX");
  return avx2;
#else
  return false;
#endif
}

}  // namespace crosslane

#ifdef CROSSLANE_WITH_AVX2
#define CROSSLANE_FASTEST(scope, name) (uses_avx2() ? scope::AVX2::name : scope::DEFAULT::name)
#else
#define CROSSLANE_FASTEST(scope, name) scope::DEFAULT::name
#endif
