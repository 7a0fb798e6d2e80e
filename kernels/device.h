// The one interface through which the engine sees a GPU, the CPU or the reference.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "kernels/gemm_call.h"
#include "kernels/quantize/plan.h"

namespace quantd {

struct DeviceInfo {
  std::string name;   // "cuda:0", "cpu" or "reference".
  std::string model;  // Such as "NVIDIA H200".
  int compute_capability = 0;
  int kernel_capability = 0;  // Differs from compute_capability if an older set is forced.
  int64_t memory_total_bytes = 0;
  std::vector<std::string> disabled_kernels;  // Those that failed their check at start-up.
};

// What a device did for a call. Operations add to the times, so one trace can span several.
struct Trace {
  std::string kernel;
  double copy_in_seconds = 0;
  double kernel_seconds = 0;
  double copy_out_seconds = 0;
};

// A matrix and its bias in the form that one device multiplies by. It must not outlive the device,
// and may be destroyed on any thread once no call uses it.
class ResidentWeight {
 public:
  virtual ~ResidentWeight() = default;
};

// Operations take checked input and return when the result is in host memory. They must not
// overlap on one device; info and memory_used_bytes may be called at any time. Running out of
// memory is ResourceExhausted and leaves the device usable.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  // What resident weights and scratch hold now.
  virtual int64_t memory_used_bytes() const = 0;

  // One result for each source, with the same bits on every device. Results share no memory with
  // the sources. InvalidArgument if a scale does not fit its type.
  virtual absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizePlan& plan,
                                                               Trace& trace) = 0;

  // [n, k] of `dtype`, which comes from PlanDequantize. The same bits on every device.
  virtual absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) = 0;

  // `bias` comes from PlanBias. The result may share the memory of both.
  virtual absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Quantized& matrix,
                                                               const std::optional<Tensor>& bias,
                                                               Trace& trace) = 0;

  // `weight` was loaded by this device, and `call` planned for its matrix. The same call always
  // gives the same bits.
  virtual absl::StatusOr<Tensor> Gemm(const ResidentWeight& weight, const GemmCall& call,
                                      Trace& trace) = 0;
};

}  // namespace quantd
