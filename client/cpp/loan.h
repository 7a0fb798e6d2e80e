// The segments that the calls of one operation use for their tensors.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/segments.h"
#include "quantd/v1/tensor.pb.h"

namespace quantd::client {

class Loan {
 public:
  Loan(const Connection& connection, std::shared_ptr<SegmentPool> pool)
      : connection_(connection), pool_(std::move(pool)) {}

  // Points `message` at a segment that holds `tensor`. False if there is no room.
  bool Send(const Tensor& tensor, v1::Tensor& message);
  // Lets the segments of the requests so far be overwritten.
  void DropInputs() { inputs_.clear(); }

  // Room for the results of the next call, which must be followed by Settle. `out` is null, or
  // where the caller wants the result, and outlives this.
  std::string Offer(const Tensor* out);
  // For an offer that the daemon may still write to: its room is not used again.
  void Spoil();
  // With the outcome of each call.
  void Settle(const absl::Status& status);
  // For each segment that the reply names, before Receive.
  void Adopt(const wire::SegmentId& id);
  absl::StatusOr<Tensor> Receive(const wire::SegmentId& id, uint64_t offset, DType dtype,
                                 const Shape& shape) const;

  // Makes the daemon forget all the client's segments. False if there were none.
  bool FreeAllRoom();

 private:
  SegmentLease Find(uint64_t number) const;

  const Connection& connection_;
  const std::shared_ptr<SegmentPool> pool_;
  const wire::Deadline start_ = wire::Deadline::clock::now();
  std::vector<SegmentLease> inputs_;
  int64_t filled_bytes_ = 0;  // Of the last of those.
  std::vector<SegmentLease> rooms_;
  const Tensor* out_ = nullptr;             // If it was offered,
  std::pair<uint64_t, int64_t> out_place_;  // as this segment and offset.
};

}  // namespace quantd::client
