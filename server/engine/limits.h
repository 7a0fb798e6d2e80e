#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "formats/byte_text.h"

namespace quantd::engine {

// What the daemon refuses with ResourceExhausted. Each has a flag of the same name.
struct Limits {
  int64_t max_message_bytes = int64_t{64} << 20;
  int64_t max_tensor_bytes = int64_t{16} << 30;  // Twice 2^31 elements of float32.
  int64_t max_output_bytes = int64_t{16} << 30;  // The result of one operation.
  int64_t max_buffer_bytes = int64_t{32} << 30;
  int64_t max_buffers = 1 << 16;  // Bounds the bookkeeping, which max_buffer_bytes does not count.
  // The part of max_buffer_bytes that local callers map. It is never more than half of that.
  int64_t max_segment_bytes = int64_t{8} << 30;
  int64_t max_weight_bytes = int64_t{1} << 50;  // The plain forms of weights in host memory.
  int64_t max_weights = 1 << 16;
  int64_t max_name_bytes = 512;
  int64_t max_queue = 1024;   // The calls that wait in any one queue.
  int64_t device_budget = 0;  // For the weights on each device; 0 is 80% of its free memory.
  std::chrono::duration<double> buffer_lease = std::chrono::minutes(5);

  // `what` is the subject of the message.
  absl::Status CheckTensor(std::string_view what, int64_t bytes) const {
    if (bytes <= max_tensor_bytes) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        what, " takes ", bytes, " bytes, but a tensor may take ", ByteText(max_tensor_bytes),
        "; split it, or raise the daemon's --max-tensor-bytes"));
  }

  absl::Status CheckOutput(std::string_view what, int64_t bytes) const {
    if (bytes <= max_output_bytes) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        what, " takes ", bytes, " bytes, but a result may take ", ByteText(max_output_bytes),
        "; split the request, or raise the daemon's --max-output-bytes"));
  }
};

}  // namespace quantd::engine
