quantd_library(quantd_kernels
  gemm_call.cc
  DEPS
  quantd_formats)

if(QUANTD_CUDA_ARCHS)
  target_sources(quantd_kernels PRIVATE
    cuda/context.cc)
  target_link_libraries(quantd_kernels PUBLIC CUDA::cudart_static)
endif()

add_subdirectory(cpu)
add_subdirectory(quantize)
add_subdirectory(reference)
