// The one interface through which the engine sees a GPU, the CPU or the reference.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "formats/unique_fd.h"
#include "ops/chain_call.h"
#include "ops/gemm_call.h"
#include "ops/quantize_call.h"

namespace quantd {

struct DeviceInfo {
  std::string name;   // "cuda:0", "cpu" or "reference"; opened again, "cuda:0#2" and so on.
  std::string model;  // Such as "NVIDIA H200".
  int compute_capability = 0;
  int kernel_capability = 0;  // Differs from compute_capability if an older set is forced.
  int64_t memory_total_bytes = 0;
  // What was left for weights and calls once the device was open. Devices whose names differ only
  // from the "#" on draw on the same memory.
  int64_t memory_free_bytes = 0;
  // In a Gemm or Chain of up to this many rows, a row's bits depend neither on their number nor on
  // the other rows, unless activations are scaled per tensor.
  int64_t most_invariant_rows = 0;
  std::vector<std::string> disabled_kernels;  // Those that failed their check at start-up.
  // Equal in the processes that can map its weights. Empty if none can.
  std::string sharing_key;
  std::string uuid;  // A GPU's, as 32 hexadecimal digits.
};

// What a device did for a call. Operations add to the times, so one trace can span several.
struct Trace {
  std::string kernel;
  double copy_in_seconds = 0;
  double kernel_seconds = 0;
  double copy_out_seconds = 0;
  // On a GPU: whether a Chain was replayed as a graph, or Quantize or Dequantize had a kernel for
  // the case.
  bool took_fast_path = false;
};

// Fails once the caller of an operation has gone, and so ends it early.
using CheckWanted = absl::FunctionRef<absl::Status()>;

// A matrix and its bias in the form that one device multiplies by. It must not outlive the device,
// and may be destroyed on any thread once no call uses it.
class ResidentWeight {
 public:
  virtual ~ResidentWeight() = default;
};

// The memory that a Load takes at the most.
struct LoadSize {
  int64_t resident_bytes = 0;  // Until the weight is destroyed.
  int64_t scratch_bytes = 0;   // Besides, until Load returns.
};

// What another process needs to map a weight.
struct ExportedWeight {
  UniqueFd memory;
  std::string layout;  // Private to the kernels of one DeviceInfo::sharing_key.
};

// Operations take checked input, run on the calling thread, and return when the result is in host
// memory. Thread-safe: operations that overlap may take turns, in no promised order.
//
// Running out of memory is ResourceExhausted and leaves the device usable. Unavailable means that
// the device is lost for the life of the process, as after a sticky CUDA error.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  // What resident weights and running calls hold now, without the fixed blocks taken at opening.
  virtual int64_t memory_used_bytes() const = 0;

  // A second handle, for long operations. Those on one handle never wait for those on the other,
  // and give the same bits. A weight that either has loaded serves both, also at once.
  virtual Device& bulk() { return *this; }

  // Unavailable if the device is lost. It asks the device, so it also notices the loss of an idle
  // one, and it waits for no operation.
  virtual absl::Status CheckHealth() { return absl::OkStatus(); }

  // Upper bounds on the device's memory that the operations below take while they run. They wait
  // for no operation. The defaults are those of a device whose memory is the host's.
  virtual int64_t QuantizeBytes(const QuantizeCall& call) const;
  virtual int64_t DequantizeBytes(const Quantized& matrix, DType dtype) const;
  virtual LoadSize LoadBytes(const Quantized& matrix, const std::optional<Tensor>& bias) const;
  virtual int64_t ChainBytes(const ChainCall& call) const;

  // One result for each source, with the same bits on every device. Results share no memory with
  // the sources. InvalidArgument if a scale does not fit its type.
  virtual absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizeCall& call,
                                                               Trace& trace) = 0;

  // [n, k] of `dtype`, which comes from ChooseDequantizedType. The same bits on every device.
  virtual absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) = 0;

  // `bias` comes from WidenBias. The result may share the memory of both.
  virtual absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Quantized& matrix,
                                                               const std::optional<Tensor>& bias,
                                                               Trace& trace) = 0;

  // `weights` were loaded by this device, one for each product of `call`. The same call always
  // gives the same bits. A long one asks `wanted` between its layers.
  virtual absl::StatusOr<ChainResult> Chain(std::span<const ResidentWeight* const> weights,
                                            const ChainCall& call, CheckWanted wanted,
                                            Trace& trace) = 0;

  // Lets all devices of this kind reach host memory directly, for as long as the result lives. It
  // must not outlive the device. Null if this one has no use for that, or cannot: operations take
  // the memory all the same. It waits for no operation.
  virtual std::shared_ptr<const void> Pin(std::span<std::byte> /*memory*/) { return nullptr; }

  // The next three are for devices with a sharing_key. A weight of so many resident bytes takes
  // this much once it is shared.
  virtual absl::StatusOr<int64_t> SharedBytes(int64_t resident_bytes) const;
  // A copy in memory that holds nothing else, and that other processes can map.
  virtual absl::StatusOr<std::unique_ptr<ResidentWeight>> CopyToShare(const ResidentWeight& weight);
  // Of such a copy. It waits for no operation.
  virtual absl::StatusOr<ExportedWeight> Export(const ResidentWeight& weight) const;

  // The Chain of one GEMM, for a caller who stays.
  absl::StatusOr<Tensor> Gemm(const ResidentWeight& weight, const GemmCall& call, Trace& trace);

 protected:
  // The part of ChainBytes that one product takes for `m` rows.
  virtual int64_t ProductBytes(const Quantized& matrix, const ProductParams& params,
                               int64_t m) const;
};

}  // namespace quantd
