find_package(CLI11 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

quantd_library(quantd_store
  store/check.cc
  store/files.cc
  store/listing.cc
  store/names.cc
  store/store.cc
  store/sweep.cc
  store/weight.cc
  store/weight_file.cc
  DEPS
  quantd_formats
  absl::cleanup
  absl::crc32c
  OpenSSL::Crypto)

quantd_library(quantd_engine
  engine/admission.cc
  engine/batcher.cc
  engine/buffer.cc
  engine/buffer_table.cc
  engine/catalog.cc
  engine/chains.cc
  engine/device_pool.cc
  engine/engine.cc
  engine/fan_out.cc
  engine/background_tasks.cc
  engine/turn_queue.cc
  engine/memory_catalog.cc
  engine/pinned_blocks.cc
  engine/residency.cc
  engine/store_catalog.cc
  engine/store_sweeper.cc
  engine/weight_ledger.cc
  engine/weights.cc
  DEPS
  quantd_devices
  quantd_store
  absl::flat_hash_map
  absl::flat_hash_set
  absl::log)

quantd_library(quantd_log
  log.cc
  DEPS
  absl::log_initialize
  absl::log_sink_registry
  absl::str_format
  absl::time
  utf8_range::utf8_validity)

quantd_library(quantd_access
  access/credentials.cc
  access/parse_size.cc
  access/tls_identity.cc
  access/tokens.cc
  DEPS
  quantd_formats
  quantd_log
  CLI11::CLI11
  gRPC::grpc++
  OpenSSL::SSL)
set_source_files_properties(access/parse_size.cc PROPERTIES COMPILE_OPTIONS -O0)

quantd_proto_library(quantd_otlp_proto tracing/otlp.proto)

quantd_library(quantd_tracing
  tracing/context.cc
  tracing/grpc_sender.cc
  tracing/settings.cc
  tracing/spans.cc
  tracing/tracer.cc
  DEPS
  quantd_engine
  quantd_log
  quantd_otlp_proto
  absl::random_random
  gRPC::grpc++)

quantd_library(quantd_metrics
  metrics/gpu_sensors.cc
  metrics/metrics.cc
  DEPS
  quantd_access
  quantd_engine
  quantd_tracing
  prometheus-cpp::core
  ${CMAKE_DL_LIBS})

# From the bytes of a request to its reply, without a socket.
quantd_library(quantd_handlers
  rpc/exchange.cc
  rpc/gemm_handler.cc
  rpc/handlers.cc
  rpc/parse.cc
  rpc/result_rooms.cc
  rpc/segment_pool.cc
  DEPS
  quantd_engine
  quantd_wire)
target_compile_definitions(quantd_handlers PUBLIC QUANTD_VERSION="${PROJECT_VERSION}")

quantd_proto_library(quantd_standard_proto rpc/health.proto rpc/reflection.proto)

quantd_library(quantd_rpc
  rpc/gemm_stream.cc
  rpc/json.cc
  rpc/json_elements.cc
  rpc/local_requests.cc
  rpc/local_server.cc
  rpc/methods.cc
  rpc/pollers.cc
  rpc/reflection.cc
  rpc/request.cc
  rpc/server.cc
  rpc/stream.cc
  rpc/streamed_gemm.cc
  DEPS
  quantd_handlers
  quantd_metrics
  quantd_standard_proto
  absl::cleanup
  gRPC::grpc++)

# All that includes httplib, so that it is compiled once and with the same settings.
quantd_library(quantd_http
  address.cc
  metrics/http.cc
  rpc/http_server.cc
  tracing/http_sender.cc
  DEPS
  quantd_rpc)
# The header alone: its CMake target would link compression, which goes unused.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
target_include_directories(quantd_http SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
target_compile_definitions(quantd_http PRIVATE
  CPPHTTPLIB_OPENSSL_SUPPORT
  CPPHTTPLIB_LISTEN_BACKLOG=SOMAXCONN)

quantd_library(quantd_daemon
  allocator.cc
  daemon.cc
  program.cc
  DEPS
  quantd_http
  CLI11::CLI11)
# These touch no tensor, and CLI11 and httplib take three times as long to compile with optimization.
target_compile_options(quantd_daemon PRIVATE -O0)
target_compile_options(quantd_http PRIVATE -O0)

add_executable(quantd main.cc)
target_link_libraries(quantd PRIVATE quantd_daemon)
