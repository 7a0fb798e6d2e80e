target_sources(quantd_kernel_basics PRIVATE gemm.cc random.cc reference_device.cc)
