#!/usr/bin/env bash
# Rewrites the Python package's descriptors and type stubs after a change to proto/:
#   ./dev run scripts/generate-python-api.sh
set -euo pipefail
cd "$(dirname "$0")/../proto"
protoc --include_imports --descriptor_set_out=../client/python/quantd/v1/descriptors.binpb \
  --pyi_out=../client/python quantd/v1/service.proto quantd/v1/quantized.proto quantd/v1/tensor.proto
