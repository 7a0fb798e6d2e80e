target_sources(quantd_kernels PRIVATE gemm.cc reference_device.cc)
