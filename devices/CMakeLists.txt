quantd_library(quantd_devices
  cuda/diagnosis.cc
  device.cc
  host/host_device.cc
  open_devices.cc
  self_test.cc
  DEPS
  quantd_kernels)

if(NOT QUANTD_CUDA_ARCHS)
  target_sources(quantd_devices PRIVATE cuda/without_cuda.cc)
  return()
endif()

target_sources(quantd_devices PRIVATE
  cuda/context.cc
  cuda/copier.cc
  cuda/discovery.cc
  cuda/gemm_job.cc
  cuda/gpu.cc
  cuda/gpu_device.cc
  cuda/gpu_weight.cc
  cuda/graph_cache.cc
  cuda/kernel_check.cc
  cuda/pinning.cc
  cuda/quantize.cc
  cuda/runner.cc
  cuda/shared_block.cc
  cuda/staging.cu)
target_link_libraries(quantd_devices PUBLIC absl::hash)
