quantd_library(quantd_wire
  local_link.cc
  wire.cc
  DEPS
  absl::cleanup
  quantd_formats
  quantd_proto)
