find_package(hwy CONFIG REQUIRED)

set(simd_sources
  cpu/simd_decode.cc cpu/simd_gemm.cc cpu/simd_gemm_int8.cc cpu/simd_round.cc cpu/simd_search.cc)
# Besides the baseline, build for AVX2, AVX-512 and NEON: other sets would add only compile time.
# Without trapping math the compiler may turn branches into selects, which changes no result.
set(baseline "HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128|HWY_SCALAR")
set_source_files_properties(${simd_sources} PROPERTIES
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|${baseline})"
  COMPILE_OPTIONS "-O3;-fno-trapping-math")
# Only this one gains from AVX3_DL, for its products of bytes.
set_source_files_properties(cpu/simd_gemm_int8.cc PROPERTIES
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=~(HWY_AVX3_DL|${baseline})")

# The GPU's layouts and plans are host code, and so are built and tested without CUDA too.
quantd_library(quantd_kernels
  cpu/feedback.cc
  cpu/gemm.cc
  cpu/gptq.cc
  cpu/quantize.cc
  cpu/row_decoder.cc
  cpu/row_rounder.cc
  cuda/layout/fp4_operands.cc
  cuda/layout/mxfp4.cc
  cuda/plan/candidates.cc
  cuda/plan/cost_model.cc
  cuda/plan/geometry.cc
  cuda/plan/grouped.cc
  cuda/plan/kernel_table.cc
  cuda/plan/plan.cc
  cuda/plan/slab_plan.cc
  cuda/plan/warp_costs.cc
  cuda/plan/wgmma_costs.cc
  reference/gemm.cc
  reference/loops.cc
  reference/random.cc
  ${simd_sources}
  DEPS
  quantd_ops
  hwy::hwy)

if(NOT QUANTD_CUDA_ARCHS)
  return()
endif()

# These spend their time on their own kernels, not on headers, so a unity build saves them nothing.
file(GLOB_RECURSE cuda_sources *.cu)
set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(quantd_cuda_kernels OBJECT
  cuda/chain/copy.cu
  cuda/chain/join.cu
  cuda/chain/route.cu
  cuda/chain/top_k.cu
  cuda/common/status.cc
  cuda/gemm/activations.cu
  cuda/gemm/finish.cu
  cuda/gemm/limbs.cu
  cuda/gemm/plain.cu
  cuda/gemm/sm80/block_sparse.cu
  cuda/gemm/sm80/bytes.cu
  cuda/gemm/sm80/centred.cu
  cuda/gemm/sm80/unpacked.cu
  cuda/gemm/sm80/w4a16.cu
  cuda/gemm/sm80/w4a8.cu
  cuda/gemm/sm80/widened.cu
  cuda/gemm/sm90/tensor_map.cc
  cuda/gemm/tile_launch.cc
  cuda/layout/pack.cu
  cuda/quantize/fast_dequantize.cu
  cuda/quantize/fast_integers.cu
  cuda/quantize/fast_minifloats.cu
  cuda/quantize/general.cu
  cuda/quantize/gptq.cu)
target_link_libraries(quantd_cuda_kernels PUBLIC quantd_ops CUDA::cudart_static)
target_sources(quantd_kernels PRIVATE $<TARGET_OBJECTS:quantd_cuda_kernels>)
target_link_libraries(quantd_kernels PUBLIC CUDA::cudart_static)

file(GLOB_RECURSE hashed_sources CONFIGURE_DEPENDS
  cuda/* ${PROJECT_SOURCE_DIR}/formats/*.h ${PROJECT_SOURCE_DIR}/ops/*.h)
list(JOIN hashed_sources "\n" hashed_lines)
file(CONFIGURE OUTPUT hashed_sources.txt CONTENT "${hashed_lines}\n")
add_custom_command(OUTPUT build_id.cc
  COMMAND ${CMAKE_COMMAND} -Dlist=hashed_sources.txt -Doutput=build_id.cc
    -P ${PROJECT_SOURCE_DIR}/cmake/build_id.cmake
  DEPENDS ${hashed_sources})

target_sources(quantd_kernels PRIVATE
  build_id.cc
  cuda/caps.cc
  cuda/chain.cc
  cuda/gemm.cc
  cuda/gemm/variants.cc
  cuda/weight.cc)
list(TRANSFORM quantd_archs PREPEND sm OUTPUT_VARIABLE built_archs)
list(JOIN built_archs ", " built_archs)
set_source_files_properties(cuda/caps.cc PROPERTIES
  COMPILE_DEFINITIONS "QUANTD_BUILT_ARCHS=\"${built_archs}\"")
set_source_files_properties(build_id.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Adds files that only some architectures can run, and defines QUANTD_WITH_<NAME>.
function(quantd_add_special_kernels name archs)
  find_path(QUANTD_CUTLASS_INCLUDE cutlass/cutlass.h REQUIRED)
  add_library(quantd_${name} OBJECT ${ARGN})
  target_include_directories(quantd_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(quantd_${name} SYSTEM PRIVATE ${QUANTD_CUTLASS_INCLUDE})
  set_target_properties(quantd_${name} PROPERTIES CUDA_ARCHITECTURES "${archs}")
  target_sources(quantd_kernels PRIVATE $<TARGET_OBJECTS:quantd_${name}>)
  string(TOUPPER ${name} upper)
  set_property(SOURCE cuda/caps.cc cuda/gemm/variants.cc APPEND PROPERTY
    COMPILE_DEFINITIONS QUANTD_WITH_${upper})
endfunction()

# Later architectures get the FP8 kernel too, so that it can be forced and tested on them.
set(fp8_archs ${CMAKE_CUDA_ARCHITECTURES})
list(REMOVE_ITEM fp8_archs 80-real)
if(89 IN_LIST quantd_archs)
  list(APPEND fp8_archs 89-real)
endif()
if(fp8_archs)
  quantd_add_special_kernels(sm89 "${fp8_archs}" cuda/gemm/sm89/fp8.cu)
endif()

if(90 IN_LIST quantd_archs)
  quantd_add_special_kernels(sm90 90a-real
    cuda/gemm/sm90/block_sparse.cu
    cuda/gemm/sm90/bytes.cu
    cuda/gemm/sm90/centred.cu
    cuda/gemm/sm90/fp8.cu
    cuda/gemm/sm90/minifloat.cu
    cuda/gemm/sm90/mxfp4.cu
    cuda/gemm/sm90/two_of_four.cu
    cuda/gemm/sm90/unpacked.cu
    cuda/gemm/sm90/w4a16.cu
    cuda/gemm/sm90/w4a8.cu)
endif()

# Built for their families, which have later chips such as sm103 and sm121.
foreach(arch 100 120)
  if(${arch}-real IN_LIST CMAKE_CUDA_ARCHITECTURES)
    quantd_add_special_kernels(sm${arch} ${arch}f-real cuda/gemm/sm100/fp4_sm${arch}.cu)
  endif()
endforeach()
