quantd_test(kernels_test
  chain_test.cc
  device_test.cc
  dispatch_test.cc
  fixture.cc
  gemm_test.cc
  reference_test.cc
  slab_test.cc
  vectors_test.cc
  DEPS
  quantd_test_vectors)

if(QUANTD_CUDA_ARCHS)
  target_sources(kernels_test PRIVATE gpu_test.cc)
endif()

# What can be shown of architectures without a card of theirs.
if(QUANTD_CUDA_ARCHS STREQUAL "all")
  quantd_test(cutlass_test cutlass_test.cc fixture.cc)

  find_package(Python REQUIRED)
  find_program(QUANTD_CUOBJDUMP cuobjdump REQUIRED)
  add_test(NAME machine_code_test
    COMMAND Python::Interpreter -m pytest ${CMAKE_CURRENT_SOURCE_DIR}/test_machine_code.py)
  set_property(TEST machine_code_test PROPERTY ENVIRONMENT
    QUANTD_KERNEL_LIBRARY=$<TARGET_FILE:quantd_kernels> QUANTD_CUOBJDUMP=${QUANTD_CUOBJDUMP})
  set_tests_properties(cutlass_test machine_code_test PROPERTIES LABELS machine-code)
endif()
