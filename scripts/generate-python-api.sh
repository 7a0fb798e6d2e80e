#!/usr/bin/env bash
# Rewrites the Python package's descriptors and type stubs after a change to proto/:
#   ./dev run scripts/generate-python-api.sh [FOLDER]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/client/python}
protoc --proto_path="$root/proto" --include_imports --pyi_out="$out" \
  --descriptor_set_out="$out/quantd/v1/descriptors.binpb" \
  quantd/v1/{tensor,quantized,service}.proto
