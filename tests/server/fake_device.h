#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "devices/device.h"
#include "devices/host/host_device.h"
#include "formats/status.h"

namespace quantd::testing {

// The CPU device with a memory of a given size, a hook that runs before each operation, and faults.
class FakeDevice : public Device {
 public:
  FakeDevice(const std::string& name, int64_t memory_bytes)
      : info_{.name = name,
              .memory_total_bytes = memory_bytes,
              .memory_free_bytes = memory_bytes,
              .most_invariant_rows = 32,
              .sharing_key = name} {}

  const DeviceInfo& info() const override { return info_; }
  int64_t memory_used_bytes() const override { return used_bytes_; }

  absl::Status CheckHealth() override {
    return is_lost ? absl::UnavailableError("an illegal memory access") : absl::OkStatus();
  }

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizeCall& plan,
                                                       Trace& trace) override {
    ABSL_RETURN_IF_ERROR(Begin());
    return cpu_->Quantize(plan, trace);
  }

  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) override {
    ABSL_RETURN_IF_ERROR(Begin());
    return cpu_->Dequantize(matrix, dtype, trace);
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Quantized& matrix,
                                                       const std::optional<Tensor>& bias,
                                                       Trace& trace) override {
    ABSL_RETURN_IF_ERROR(Begin());
    if (used_bytes_ + bytes_of_others + matrix.size_bytes() > info_.memory_total_bytes) {
      return absl::ResourceExhaustedError("the device is full");
    }
    return std::make_unique<Resident>(cpu_->Load(matrix, bias, trace).value(), matrix.size_bytes(),
                                      used_bytes_);
  }

  absl::StatusOr<ChainResult> Chain(std::span<const ResidentWeight* const> weights,
                                    const ChainCall& call, CheckWanted wanted,
                                    Trace& trace) override {
    ABSL_RETURN_IF_ERROR(Begin());
    if (call.m() > most_rows) return absl::ResourceExhaustedError("the device is full");
    std::vector<const ResidentWeight*> loaded;
    for (const ResidentWeight* weight : weights) {
      loaded.push_back(static_cast<const Resident*>(weight)->loaded.get());
    }
    return cpu_->Chain(loaded, call, wanted, trace);
  }

  absl::StatusOr<int64_t> SharedBytes(int64_t resident_bytes) const override {
    return resident_bytes + sharing_padding;
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> CopyToShare(
      const ResidentWeight& weight) override {
    ABSL_RETURN_IF_ERROR(Begin());
    const auto& original = static_cast<const Resident&>(weight);
    return std::make_unique<Resident>(original.loaded, original.bytes + sharing_padding,
                                      used_bytes_);
  }

  absl::StatusOr<ExportedWeight> Export(const ResidentWeight& /*weight*/) const override {
    return ExportedWeight{.layout = info_.name};
  }

  int64_t sharing_padding = 0;
  std::function<void()> on_operation = [] {};
  std::atomic<int> operations = 0;
  std::atomic<bool> is_lost = false;
  std::atomic<int64_t> bytes_of_others = 0;   // Memory that another process has taken.
  std::atomic<int64_t> most_rows = kMaxRows;  // A Gemm of more runs out of memory.

 private:
  struct Resident : ResidentWeight {
    Resident(std::shared_ptr<ResidentWeight> loaded, int64_t bytes, std::atomic<int64_t>& used)
        : loaded(std::move(loaded)), bytes(bytes), used(used) {
      used += bytes;
    }
    ~Resident() override { used -= bytes; }

    std::shared_ptr<ResidentWeight> loaded;
    int64_t bytes;
    std::atomic<int64_t>& used;
  };

  absl::Status Begin() {
    ++operations;
    on_operation();
    return CheckHealth();
  }

  DeviceInfo info_;
  std::unique_ptr<Device> cpu_ = MakeCpuDevice();
  std::atomic<int64_t> used_bytes_ = 0;
};

}  // namespace quantd::testing
