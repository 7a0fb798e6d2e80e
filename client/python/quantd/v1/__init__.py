"""The messages and the stub of the gRPC API, under the names that protoc would give them."""
