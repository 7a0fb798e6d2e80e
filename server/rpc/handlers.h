// What each method does between its request and its reply: convert, call the engine, convert.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "quantd/v1/service.pb.h"
#include "server/rpc/exchange.h"

namespace quantd::rpc {

absl::Status Handle(Exchange& call, const v1::QuantizeRequest& request,
                    v1::QuantizeResponse& reply);
absl::Status Handle(Exchange& call, const v1::PackRequest& request, v1::PackResponse& reply);
absl::Status Handle(Exchange& call, const v1::UnpackRequest& request, v1::UnpackResponse& reply);
absl::Status Handle(Exchange& call, const v1::DequantizeRequest& request,
                    v1::DequantizeResponse& reply);
absl::Status Handle(Exchange& call, const v1::GemmRequest& request, v1::GemmResponse& reply);
absl::Status Handle(Exchange& call, const v1::MoeRequest& request, v1::MoeResponse& reply);
// The last two in two steps, between which the call may wait without a thread.
using Pending = std::unique_ptr<engine::PendingChain>;
absl::StatusOr<Pending> Begin(Exchange& call, const v1::GemmRequest& request);
absl::StatusOr<Pending> Begin(Exchange& call, const v1::MoeRequest& request);
absl::Status Finish(Exchange& call, Pending pending, const v1::GemmRequest& request,
                    v1::GemmResponse& reply);
absl::Status Finish(Exchange& call, Pending pending, v1::Tensor& y);

absl::Status Handle(Exchange& call, const v1::CreateWeightRequest& request,
                    v1::CreateWeightResponse& reply);
absl::Status Handle(Exchange& call, const v1::GetWeightRequest& request,
                    v1::GetWeightResponse& reply);
absl::Status Handle(Exchange& call, const v1::ListWeightsRequest& request,
                    v1::ListWeightsResponse& reply);
absl::Status Handle(Exchange& call, const v1::DeleteWeightRequest& request,
                    v1::DeleteWeightResponse& reply);

absl::Status Handle(Exchange& call, const v1::CreateBufferRequest& request,
                    v1::CreateBufferResponse& reply);
// One chunk, whose id is filled in. It adds to `reply`.
absl::Status Handle(Exchange& call, const v1::WriteBufferRequest& chunk,
                    v1::WriteBufferResponse& reply);
// The same with `data` in the place of the chunk's own.
absl::Status Handle(Exchange& call, const v1::WriteBufferRequest& chunk, const absl::Cord& data,
                    v1::WriteBufferResponse& reply);
// Finds the bytes to send.
absl::Status Handle(Exchange& call, const v1::ReadBufferRequest& request, Tensor& range);
absl::Status Handle(Exchange& call, const v1::DeleteBufferRequest& request,
                    v1::DeleteBufferResponse& reply);

absl::Status Handle(Exchange& call, const v1::GetServerInfoRequest& request,
                    v1::GetServerInfoResponse& reply);

}  // namespace quantd::rpc
