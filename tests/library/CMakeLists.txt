quantd_test(library_test
  experts_test.cc
  library_test.cc
  ${PROJECT_SOURCE_DIR}/tests/kernels/fixture.cc
  ${PROJECT_SOURCE_DIR}/tests/kernels/network.cc
  DEPS
  quantd::kernels)
if(QUANTD_CUDA_ARCHS)
  target_sources(library_test PRIVATE streams_test.cc)
  target_compile_definitions(library_test PRIVATE QUANTD_WITH_CUDA)
endif()
