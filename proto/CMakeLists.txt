find_package(Protobuf CONFIG REQUIRED GLOBAL)
find_package(gRPC CONFIG REQUIRED GLOBAL)

# The messages and the gRPC stubs, included as "quantd/v1/service.pb.h".
add_library(quantd_proto STATIC)
protobuf_generate(
  TARGET quantd_proto
  PROTOS quantd/v1/quantized.proto quantd/v1/service.proto quantd/v1/tensor.proto
  IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
protobuf_generate(
  TARGET quantd_proto
  PROTOS quantd/v1/service.proto
  IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR}
  LANGUAGE grpc
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_include_directories(quantd_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(quantd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
# Generated code spends its time in the libraries, and compiles much sooner this way.
target_compile_options(quantd_proto PRIVATE -O1 -w)

quantd_library(quantd_wire
  local_link.cc
  wire.cc
  DEPS
  absl::cleanup
  quantd_formats
  quantd_proto)
