// What the CPU and the reference device share: all but their loops.

#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "kernels/cpu/host_chain.h"
#include "kernels/device.h"
#include "kernels/quantize/job.h"

namespace quantd {

// `out` has its type and shape, and is yet to be filled.
struct HostKernels {
  std::string_view family;  // The start of every kernel name, such as "cpu".
  void (*round)(const RoundingJob& job);
  void (*dequantize)(const QuantizedView& w, Tensor& out);
  HostGemm gemm;
};

// A device whose resident weights are plain matrices in host memory.
std::unique_ptr<Device> MakeHostDevice(std::string name, std::string model,
                                       const HostKernels& kernels);

}  // namespace quantd
