find_package(hwy CONFIG REQUIRED)

set(simd_sources simd_decode.cc simd_gemm.cc simd_round.cc simd_search.cc)
target_sources(quantd_kernel_basics PRIVATE
  cpu_device.cc gemm.cc host_chain.cc host_kernels.cc quantize.cc row_decoder.cc row_rounder.cc
  ${simd_sources})
target_link_libraries(quantd_kernel_basics PUBLIC hwy::hwy)

# Besides the baseline, build for AVX2, AVX-512 and NEON: other sets would add only compile time.
# Without trapping math the compiler may turn branches into selects, which changes no result.
set_source_files_properties(${simd_sources} TARGET_DIRECTORY quantd_kernel_basics PROPERTIES
  COMPILE_DEFINITIONS
  "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128|HWY_SCALAR)"
  COMPILE_OPTIONS "-O3;-fno-trapping-math")
