target_sources(quantd_kernels PRIVATE gemm.cc)
