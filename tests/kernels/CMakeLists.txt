quantd_test(kernels_test
  accuracy_test.cc
  chain_test.cc
  device_test.cc
  dispatch_test.cc
  fixture.cc
  gemm_test.cc
  lifelike.cc
  mask_test.cc
  mixed_types_test.cc
  network.cc
  reference_test.cc
  routes_test.cc
  slab_test.cc
  vectors_test.cc
  DEPS
  quantd_test_vectors)

if(QUANTD_CUDA_ARCHS)
  target_sources(kernels_test PRIVATE current_device_test.cc gpu_test.cc)
  foreach(call SetDevice Free FreeAsync FreeHost EventDestroy GraphExecDestroy MemPoolDestroy
      StreamDestroy StreamSynchronize)
    target_link_options(kernels_test PRIVATE LINKER:--wrap=cuda${call})
  endforeach()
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
