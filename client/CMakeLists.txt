quantd_library(quantd_client
  cpp/bands.cc
  cpp/client.cc
  cpp/connection.cc
  cpp/gemm_lines.cc
  cpp/operation.cc
  cpp/private_daemon.cc
  cpp/replies.cc
  cpp/strided.cc
  DEPS
  quantd_wire
  absl::cleanup)
if(QUANTD_CLIENT_ONLY)
  return()
endif()

find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

quantd_library(quantd_checkpoint
  checkpoint/checkpoint.cc
  checkpoint/config_reader.cc
  checkpoint/config_writer.cc
  checkpoint/convert.cc
  checkpoint/destination.cc
  checkpoint/family.cc
  checkpoint/folder.cc
  checkpoint/json.cc
  checkpoint/pipeline.cc
  checkpoint/plan.cc
  checkpoint/quantize.cc
  checkpoint/rewrite.cc
  checkpoint/statistics.cc
  checkpoint/stored.cc
  checkpoint/target.cc
  checkpoint/transpose.cc
  checkpoint/work.cc
  DEPS
  quantd_client
  nlohmann_json::nlohmann_json)
# Most of these files direct the work and touch no weight. They compile much sooner this way.
target_compile_options(quantd_checkpoint PRIVATE -O0)
set_source_files_properties(checkpoint/json.cc checkpoint/transpose.cc PROPERTIES COMPILE_OPTIONS -O2)

quantd_library(quantd_load
  load/load.cc
  DEPS
  quantd_formats)

add_executable(quantctl
  cli/bench.cc
  cli/info.cc
  cli/inspect.cc
  cli/main.cc
  cli/put.cc
  cli/report.cc
  cli/rewrite.cc
  cli/table.cc
  cli/weights.cc)
target_link_libraries(quantctl PRIVATE
  quantd_checkpoint
  quantd_load
  absl::time
  CLI11::CLI11
  nlohmann_json::nlohmann_json
  utf8_range::utf8_validity)
target_compile_definitions(quantctl PRIVATE QUANTD_VERSION="${PROJECT_VERSION}")
# Commands spend their time in the libraries, and compile much sooner this way.
target_compile_options(quantctl PRIVATE -O0)
set_source_files_properties(cli/bench.cc PROPERTIES COMPILE_OPTIONS -O1)
