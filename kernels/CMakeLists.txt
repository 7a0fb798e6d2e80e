quantd_library(quantd_kernels
  cuda/diagnosis.cc
  cuda/slab_plan.cc
  gemm_call.cc
  kernel_table.cc
  open_devices.cc
  reference/random.cc
  self_test.cc
  sm100/fp4_operands.cc
  sm80/cost_model.cc
  sm80/plan.cc
  DEPS
  quantd_formats)

add_subdirectory(cpu)
add_subdirectory(quantize)
add_subdirectory(reference)

if(NOT QUANTD_CUDA_ARCHS)
  target_sources(quantd_kernels PRIVATE cuda/without_cuda.cc)
  return()
endif()

target_sources(quantd_kernels PRIVATE
  cuda/activations.cu
  cuda/context.cc
  cuda/discovery.cc
  cuda/gemm_job.cc
  cuda/gpu.cc
  cuda/gpu_device.cc
  cuda/gpu_weight.cc
  cuda/pack.cu
  cuda/plain_gemm.cu
  sm80/block_sparse.cu
  sm80/finish.cu
  sm80/unpacked.cu
  sm80/w4a16.cu
  sm80/w4a8.cu
  sm80/widened.cu)
target_link_libraries(quantd_kernels PUBLIC CUDA::cudart_static)
list(TRANSFORM quantd_archs PREPEND sm OUTPUT_VARIABLE built_archs)
list(JOIN built_archs ", " built_archs)
set_source_files_properties(cuda/gpu.cc PROPERTIES
  COMPILE_DEFINITIONS "QUANTD_BUILT_ARCHS=\"${built_archs}\"")

# Adds a file that only some architectures can run, and defines QUANTD_WITH_<NAME> if it is built.
function(quantd_add_special_kernel name source)
  if(NOT ARGN)
    return()
  endif()
  add_library(quantd_${name} OBJECT ${source})
  target_include_directories(quantd_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  set_target_properties(quantd_${name} PROPERTIES CUDA_ARCHITECTURES "${ARGN}")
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
quantd_add_special_kernel(sm89 sm89/w4afp8.cu ${fp8_archs})

foreach(arch 100 120)
  if(arch IN_LIST quantd_archs)
    find_path(QUANTD_CUTLASS_INCLUDE cutlass/cutlass.h REQUIRED)
    quantd_add_special_kernel(sm${arch} sm100/fp4_sm${arch}.cu ${arch}a-real)
    target_include_directories(quantd_sm${arch} SYSTEM PRIVATE ${QUANTD_CUTLASS_INCLUDE})
  endif()
endforeach()
