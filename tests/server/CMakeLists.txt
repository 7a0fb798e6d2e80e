quantd_test(server_test
  batching_test.cc
  buffer_test.cc
  engine_test.cc
  experts_test.cc
  lists_test.cc
  names_test.cc
  pinned_blocks_test.cc
  pool_test.cc
  sharing_test.cc
  store_test.cc
  stored_weights_test.cc
  DEPS
  quantd_engine)

# Apart, since ThreadSanitizer runs server_test and cannot see into gRPC.
quantd_test(pollers_test pollers_test.cc DEPS quantd_rpc)

# For tests/python.
add_executable(quantd_puppet puppet.cc)
target_link_libraries(quantd_puppet PRIVATE quantd_daemon)
target_compile_options(quantd_puppet PRIVATE -O0)

# Beside the programs, under a name that no loader finds by itself.
add_library(fake_nvml MODULE fake_nvml.cc)
set_target_properties(fake_nvml PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(quantd_puppet fake_nvml)
