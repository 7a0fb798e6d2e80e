# libquantd_kernels.so. The name `quantd_kernels` is that of the layer within it.
add_library(quantd_kernels_library SHARED
  api.cc
  arguments.cc
  cpu_weight.cc)
add_library(quantd::kernels ALIAS quantd_kernels_library)
target_link_libraries(quantd_kernels_library PUBLIC quantd_kernels_header PRIVATE quantd_devices)
set_target_properties(quantd_kernels_library PROPERTIES
  OUTPUT_NAME quantd_kernels
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# Its threads and CUDA's callbacks run its code, so it is never unloaded.
target_link_options(quantd_kernels_library PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
if(NOT QUANTD_SANITIZERS)
  # A process such as Python's may have loaded an older libstdc++ than our compiler's.
  target_link_options(quantd_kernels_library PRIVATE -static-libstdc++ LINKER:--no-undefined)
endif()

if(QUANTD_CUDA_ARCHS)
  target_sources(quantd_kernels_library PRIVATE
    daemon_link.cc
    gpu_weight.cc
    process_gpu.cc
    stream_tracker.cc)
  target_link_libraries(quantd_kernels_library PRIVATE quantd_packets)
else()
  target_sources(quantd_kernels_library PRIVATE without_cuda.cc)
endif()
