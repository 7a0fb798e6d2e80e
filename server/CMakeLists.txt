find_package(CLI11 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

quantd_library(quantd_store
  store/files.cc
  store/store.cc
  store/weight_file.cc
  DEPS
  quantd_formats
  absl::cleanup
  absl::crc32c
  OpenSSL::Crypto)

quantd_library(quantd_engine
  engine/batcher.cc
  engine/buffer.cc
  engine/buffer_table.cc
  engine/catalog.cc
  engine/device_pool.cc
  engine/engine.cc
  engine/errands.cc
  engine/lane.cc
  engine/memory_catalog.cc
  engine/residency.cc
  engine/store_catalog.cc
  engine/weights.cc
  DEPS
  quantd_kernels
  quantd_store
  absl::flat_hash_map
  absl::log)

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
