// One request of a StreamGemm or a local link, from its bytes to its reply.

#pragma once

#include <functional>
#include <string_view>

#include "server/rpc/handlers.h"
#include "server/rpc/request.h"
#include "wire/stack_arena.h"

namespace quantd::rpc {

// Different threads may use it, one after the other.
class StreamedGemm {
 public:
  // Checks the request and finds its weights, which blocks if they must be loaded.
  StreamedGemm(const Backend& backend, std::string_view rpc, Caller& caller,
               const absl::Cord& bytes);

  // These two are as for an engine::PendingChain.
  bool Join(std::function<void()> on_due);
  bool is_done() const { return pending_ == nullptr || pending_->is_done(); }
  // A failure is in the reply, and is also returned.
  absl::Status Answer(v1::StreamGemmResponse& reply);

 private:
  absl::Status Prepare(Exchange& call);

  wire::StackArena arena_;
  v1::StreamGemmRequest& message_ = arena_.Make<v1::StreamGemmRequest>();
  Request request_;
  uint64_t number_ = 0;
  absl::Status status_;
  Pending pending_;  // Null after a failure.
};

}  // namespace quantd::rpc
