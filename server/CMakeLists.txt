find_package(CLI11 CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

quantd_library(quantd_engine
  engine/buffer.cc
  engine/buffer_table.cc
  engine/device_pool.cc
  engine/engine.cc
  engine/weight_table.cc
  DEPS
  quantd_kernels
  absl::flat_hash_map)

quantd_library(quantd_metrics
  metrics/metrics.cc
  DEPS
  quantd_engine
  prometheus-cpp::pull)

quantd_library(quantd_rpc
  rpc/exchange.cc
  rpc/handlers.cc
  rpc/server.cc
  DEPS
  quantd_engine
  quantd_metrics
  quantd_wire
  absl::cleanup
  gRPC::grpc++_reflection
  utf8_range::utf8_validity)
target_compile_definitions(quantd_rpc PUBLIC QUANTD_VERSION="${PROJECT_VERSION}")

add_executable(quantd address.cc daemon.cc main.cc)
target_link_libraries(quantd PRIVATE quantd_rpc CLI11::CLI11)
# In the program itself, since the linker would drop it from a library.
protobuf_generate(TARGET quantd PROTOS rpc/health.proto IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(quantd SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# These run once, and CLI11 takes three times as long to compile with optimization.
target_compile_options(quantd PRIVATE -O0)
install(TARGETS quantd)
