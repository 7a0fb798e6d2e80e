find_package(nlohmann_json CONFIG REQUIRED)

quantd_library(quantd_formats
  layouts/arrangement.cc
  layouts/awq_gptq.cc
  layouts/capacity.cc
  layouts/codec.cc
  layouts/compressed_tensors.cc
  layouts/fastdeploy.cc
  layouts/fp8.cc
  layouts/layout.cc
  layouts/marlin.cc
  layouts/mxfp4.cc
  layouts/nvfp4.cc
  layouts/source.cc
  layouts/sparse.cc
  experts.cc
  parallel.cc
  placement.cc
  presets.cc
  quantized.cc
  safetensors/file.cc
  safetensors/header.cc
  safetensors/reader.cc
  safetensors/stream.cc
  safetensors/writer.cc
  sparsity.cc
  stack.cc
  tensor.cc
  validate.cc
  DEPS
  absl::check
  absl::status_macros
  absl::statusor
  absl::str_format
  absl::strings
  Threads::Threads)
target_link_libraries(quantd_formats PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
