find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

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

quantd_library(quantd_checkpoint
  checkpoint/plan.cc
  checkpoint/quantize.cc
  DEPS
  quantd_client)

quantd_library(quantd_load
  load/load.cc
  DEPS
  quantd_formats)

add_executable(quantctl
  cli/bench.cc cli/info.cc cli/main.cc cli/quantize.cc cli/table.cc cli/weights.cc)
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
install(TARGETS quantctl)
