quantd_library(quantd_packets
  packets.cc
  DEPS
  quantd_formats)

quantd_library(quantd_wire
  local_link.cc
  raw_messages.cc
  segments.cc
  wire.cc
  DEPS
  absl::cleanup
  quantd_packets
  quantd_proto)
