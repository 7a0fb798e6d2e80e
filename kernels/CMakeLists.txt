quantd_library(quantd_kernels
  cuda/diagnosis.cc
  gemm_call.cc
  kernel_table.cc
  open_devices.cc
  reference/random.cc
  self_test.cc
  DEPS
  quantd_formats)

target_sources(quantd_kernels PRIVATE cuda/without_cuda.cc)
if(QUANTD_CUDA_ARCHS)
  target_sources(quantd_kernels PRIVATE
    cuda/context.cc)
  target_link_libraries(quantd_kernels PUBLIC CUDA::cudart_static)
endif()

add_subdirectory(cpu)
add_subdirectory(quantize)
add_subdirectory(reference)
