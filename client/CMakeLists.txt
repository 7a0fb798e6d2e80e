quantd_library(quantd_client
  cpp/attached.cc
  cpp/bands.cc
  cpp/client.cc
  cpp/connection.cc
  cpp/conversions.cc
  cpp/loan.cc
  cpp/operation.cc
  cpp/private_daemon.cc
  cpp/products.cc
  cpp/replies.cc
  cpp/requests.cc
  cpp/segments.cc
  cpp/stream_pool.cc
  cpp/strided.cc
  cpp/weights.cc
  DEPS
  quantd_kernels_header
  quantd_wire
  absl::cleanup)
set_source_files_properties(cpp/attached.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(QUANTD_CLIENT_ONLY)
  return()
endif()

find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)

# The Python package has the table of architectures, and quantctl a copy.
set(table ${CMAKE_CURRENT_SOURCE_DIR}/python/quantd/architectures.jsonl)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(READ ${table} architecture_table)
configure_file(checkpoint/architecture_table.cc.in architecture_table.cc @ONLY)

quantd_library(quantd_checkpoint
  ${CMAKE_CURRENT_BINARY_DIR}/architecture_table.cc
  checkpoint/architecture.cc
  checkpoint/budget.cc
  checkpoint/calibration.cc
  checkpoint/channel.cc
  checkpoint/checkpoint.cc
  checkpoint/config_reader.cc
  checkpoint/config_writer.cc
  checkpoint/convert.cc
  checkpoint/dequantize.cc
  checkpoint/destination.cc
  checkpoint/dialects.cc
  checkpoint/digest.cc
  checkpoint/experts.cc
  checkpoint/float_view.cc
  checkpoint/folder.cc
  checkpoint/form.cc
  checkpoint/journal.cc
  checkpoint/json.cc
  checkpoint/loaders.cc
  checkpoint/matrices.cc
  checkpoint/names.cc
  checkpoint/pipeline.cc
  checkpoint/plan.cc
  checkpoint/quantize.cc
  checkpoint/rewrite.cc
  checkpoint/selection.cc
  checkpoint/statistics.cc
  checkpoint/stored.cc
  checkpoint/target.cc
  checkpoint/targets.cc
  checkpoint/transpose.cc
  checkpoint/work.cc
  DEPS
  quantd_client
  quantd_store
  nlohmann_json::nlohmann_json
  re2::re2)
target_compile_definitions(quantd_checkpoint PRIVATE QUANTD_VERSION="${PROJECT_VERSION}")
# Most of these files direct the work and touch no weight. They compile much sooner this way.
target_compile_options(quantd_checkpoint PRIVATE -O0)
set_source_files_properties(checkpoint/dialects.cc checkpoint/json.cc checkpoint/names.cc
  checkpoint/transpose.cc PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/architecture_table.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

quantd_library(quantd_load
  load/load.cc
  DEPS
  quantd_formats)

add_executable(quantctl
  cli/bench.cc
  cli/info.cc
  cli/inspect.cc
  cli/main.cc
  cli/npy.cc
  cli/put.cc
  cli/python.cc
  cli/report.cc
  cli/rewrite.cc
  cli/store.cc
  cli/table.cc
  cli/uploads.cc
  cli/weights.cc)
target_link_libraries(quantctl PRIVATE
  quantd_checkpoint
  quantd_load
  quantd_store
  absl::time
  CLI11::CLI11
  nlohmann_json::nlohmann_json
  utf8_range::utf8_validity)
target_compile_definitions(quantctl PRIVATE QUANTD_VERSION="${PROJECT_VERSION}")
# Commands spend their time in the libraries, and compile much sooner this way.
target_compile_options(quantctl PRIVATE -O0)
set_source_files_properties(cli/bench.cc PROPERTIES COMPILE_OPTIONS -O1)
