# All but the GPU's GEMM, which takes minutes to compile. It is part of quantd_kernels.
add_library(quantd_kernel_basics OBJECT chain_call.cc device.cc gemm_call.cc kernel_table.cc)
target_link_libraries(quantd_kernel_basics PUBLIC quantd_formats)

quantd_library(quantd_kernels
  cuda/diagnosis.cc
  cuda/mxfp4.cc
  cuda/slab_plan.cc
  open_devices.cc
  self_test.cc
  sm100/fp4_operands.cc
  cuda/candidates.cc
  cuda/cost_model.cc
  sm80/warp_costs.cc
  sm90/group_costs.cc
  cuda/geometry.cc
  cuda/plan.cc
  DEPS
  quantd_formats)
target_link_libraries(quantd_kernels PRIVATE quantd_kernel_basics)

add_subdirectory(cpu)
add_subdirectory(quantize)
add_subdirectory(reference)

if(NOT QUANTD_CUDA_ARCHS)
  target_sources(quantd_kernels PRIVATE cuda/without_cuda.cc)
  return()
endif()

# These spend their time on their own kernels, not on headers, so a unity build saves them nothing.
file(GLOB_RECURSE cuda_sources *.cu)
set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

target_sources(quantd_kernel_basics PRIVATE cuda/context.cc cuda/copier.cc)
target_link_libraries(quantd_kernel_basics PUBLIC CUDA::cudart_static)

target_sources(quantd_kernels PRIVATE
  chain/enqueue.cc
  chain/graph_cache.cc
  chain/join.cu
  chain/mail.cu
  chain/runner.cc
  chain/top_k.cu
  cuda/activations.cu
  cuda/discovery.cc
  cuda/finish.cu
  cuda/gemm_job.cc
  cuda/gpu.cc
  cuda/gpu_device.cc
  cuda/gpu_weight.cc
  cuda/pack.cu
  cuda/plain_gemm.cu
  cuda/tile_launch.cc
  sm80/block_sparse.cu
  sm80/bytes.cu
  sm80/unpacked.cu
  sm80/w4a16.cu
  sm80/w4a8.cu
  sm80/widened.cu
  sm90/tensor_map.cc)
target_link_libraries(quantd_kernels PUBLIC CUDA::cudart_static absl::hash)
list(TRANSFORM quantd_archs PREPEND sm OUTPUT_VARIABLE built_archs)
list(JOIN built_archs ", " built_archs)
set_source_files_properties(cuda/gpu.cc PROPERTIES
  COMPILE_DEFINITIONS "QUANTD_BUILT_ARCHS=\"${built_archs}\"")

# Adds files that only some architectures can run, and defines QUANTD_WITH_<NAME>.
function(quantd_add_special_kernels name archs)
  find_path(QUANTD_CUTLASS_INCLUDE cutlass/cutlass.h REQUIRED)
  add_library(quantd_${name} OBJECT ${ARGN})
  target_include_directories(quantd_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(quantd_${name} SYSTEM PRIVATE ${QUANTD_CUTLASS_INCLUDE})
  set_target_properties(quantd_${name} PROPERTIES CUDA_ARCHITECTURES "${archs}")
  target_sources(quantd_kernels PRIVATE $<TARGET_OBJECTS:quantd_${name}>)
  string(TOUPPER ${name} upper)
  set_property(SOURCE cuda/gpu.cc APPEND PROPERTY COMPILE_DEFINITIONS QUANTD_WITH_${upper})
endfunction()

# Later architectures get the FP8 kernel too, so that it can be forced and tested on them.
set(fp8_archs ${CMAKE_CUDA_ARCHITECTURES})
list(REMOVE_ITEM fp8_archs 80-real)
if(89 IN_LIST quantd_archs)
  list(APPEND fp8_archs 89-real)
endif()
if(fp8_archs)
  quantd_add_special_kernels(sm89 "${fp8_archs}" sm89/fp8.cu)
endif()

if(90 IN_LIST quantd_archs)
  quantd_add_special_kernels(sm90 90a-real
    sm90/block_sparse.cu sm90/bytes.cu sm90/minifloat.cu sm90/two_of_four.cu sm90/unpacked.cu
    sm90/w4a16.cu sm90/w4a8.cu)
endif()

# Built for their families, which have later chips such as sm103 and sm121.
foreach(arch 100 120)
  if(${arch}-real IN_LIST CMAKE_CUDA_ARCHITECTURES)
    quantd_add_special_kernels(sm${arch} ${arch}f-real sm100/fp4_sm${arch}.cu)
  endif()
endforeach()
