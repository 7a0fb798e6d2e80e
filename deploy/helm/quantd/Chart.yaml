apiVersion: v2
name: quantd
description: Quantize, pack, dequantize and quantized GEMM over gRPC, on GPU nodes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
