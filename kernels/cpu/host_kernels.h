// What the CPU and the reference device share: all but their loops.

#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "kernels/device.h"
#include "kernels/quantize/job.h"

namespace quantd {

// `out` and `y` have their type and shape, and are yet to be filled.
struct HostKernels {
  std::string_view family;  // The start of every kernel name, such as "cpu".
  void (*round)(const RoundingJob& job);
  void (*dequantize)(const QuantizedView& w, Tensor& out);
  // `call` has at least one row, and its bias is the one that applies.
  void (*gemm)(const QuantizedView& w, const GemmCall& call, Tensor& y);
};

// A device whose resident weights are plain matrices in host memory.
std::unique_ptr<Device> MakeHostDevice(std::string name, std::string model,
                                       const HostKernels& kernels);

}  // namespace quantd
