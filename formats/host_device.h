#pragma once

// Marks a function that is written once and compiled for both the host and the GPU. Headers that
// hold such functions include nothing but each other and the standard library.
#ifdef __CUDACC__
#define QUANTD_HD __host__ __device__ inline
#else
#define QUANTD_HD inline
#endif

namespace quantd {

template <typename T, typename U>
QUANTD_HD constexpr T CeilDiv(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <typename T, typename U>
QUANTD_HD constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * static_cast<T>(multiple);
}

}  // namespace quantd
