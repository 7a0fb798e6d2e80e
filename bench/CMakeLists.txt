if(NOT QUANTD_CUDA_ARCHS)
  return()
endif()

find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_executable(quantd_bench
  checks.cc cublas.cc experts.cc layers.cc main.cc measure.cc probes.cu report.cc shapes.cc timer.cc)
target_link_libraries(quantd_bench PRIVATE
  absl::cleanup CLI11::CLI11 nlohmann_json::nlohmann_json quantd_devices ${CMAKE_DL_LIBS})

add_executable(quantd_fit fit.cc)
target_link_libraries(quantd_fit PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json quantd_devices)

add_executable(quantd_convert_bench convert.cc probes.cu timer.cc)
target_link_libraries(quantd_convert_bench PRIVATE absl::cleanup CLI11::CLI11 quantd_devices)
