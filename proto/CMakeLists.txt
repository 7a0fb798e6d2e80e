find_package(Protobuf CONFIG REQUIRED GLOBAL)
find_package(gRPC CONFIG REQUIRED GLOBAL)

# The messages and the gRPC stubs, included as "quantd/v1/service.pb.h".
quantd_proto_library(quantd_proto
  quantd/v1/quantized.proto quantd/v1/service.proto quantd/v1/tensor.proto)
protobuf_generate(
  TARGET quantd_proto
  PROTOS quantd/v1/service.proto
  IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR}
  LANGUAGE grpc
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_link_libraries(quantd_proto PUBLIC gRPC::grpc++)
