# What quantd needs to build and test without CUDA. ./dev installs it, and adds the lists in
# scripts/environment-*.yml when a command needs them.
name: quantd
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The sysroot sets the oldest glibc that the binaries run on.
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake>=3.28
  - ninja
  - ccache
  - patchelf

  - libgrpc=1.83
  - libprotobuf
  - libabseil>=20260526
  - prometheus-cpp=1.3
  - cpp-httplib>=0.43
  - nlohmann_json
  - cli11
  - libhwy
  - openssl
  - gtest=1.17
  - gmock=1.17

  - python=3.11
  - grpcio
  - protobuf
  - numpy
  - ml_dtypes
  - huggingface_hub
  - safetensors
  - tokenizers
  - pyyaml
  - prometheus_client
  - pytest
  - pytest-xdist
  - opentelemetry-proto
  - opentelemetry-sdk
  - curl
  - grpcurl
