#include "server/rpc/streamed_gemm.h"

#include <utility>

#include "formats/status.h"
#include "server/rpc/parse.h"

namespace quantd::rpc {

StreamedGemm::StreamedGemm(const Backend& backend, std::string_view rpc, Caller& caller,
                           const absl::Cord& bytes)
    : request_(backend, rpc, caller), status_(request_.Admit()) {
  if (status_.ok()) status_ = request_.Parse(bytes, message_);
  number_ = status_.ok() ? message_.id() : PeekStreamId(bytes);
  request_.Identify(message_, number_);
  if (status_.ok()) status_ = request_.RunStep([&](Exchange& call) { return Prepare(call); });
}

absl::Status StreamedGemm::Prepare(Exchange& call) {
  const double timeout = message_.timeout_seconds();
  if (!(timeout >= 0)) {
    return InvalidArgument("timeout_seconds is ", timeout, "; use a positive number, or 0");
  }
  if (timeout > 0) request_.LimitTo(timeout);
  if (message_.has_moe() && message_.has_gemm()) {
    return InvalidArgument("gemm and moe are set; use only one");
  }
  ABSL_ASSIGN_OR_RETURN(
      pending_, message_.has_moe() ? Begin(call, message_.moe()) : Begin(call, message_.gemm()));
  return absl::OkStatus();
}

bool StreamedGemm::Join(std::function<void()> on_due) {
  return pending_ != nullptr && pending_->Join(std::move(on_due));
}

absl::Status StreamedGemm::Answer(v1::StreamGemmResponse& reply) {
  reply.set_id(number_);
  v1::GemmResponse& gemm = *reply.mutable_gemm();
  if (status_.ok()) {
    status_ = request_.RunStep([&](Exchange& call) {
      return message_.has_moe() ? Finish(call, std::move(pending_), *gemm.mutable_y())
                                : Finish(call, std::move(pending_), message_.gemm(), gemm);
    });
  }
  absl::Status status = request_.Finish(request_.EndRun(status_), gemm.mutable_run());
  if (!status.ok()) {
    v1::Failure& failure = *reply.mutable_failure();
    failure.set_code(status.raw_code());
    failure.set_message(status.message());
    failure.set_request_id(request_.id());
  }
  return status;
}

}  // namespace quantd::rpc
