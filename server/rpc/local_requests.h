// The daemon's side of the requests in wire/packets.h.

#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "server/rpc/request.h"
#include "wire/packets.h"

namespace quantd::rpc {

// Those of one connection. Its end lets go of all the weights that it has mapped, and
// of its segments.
class LocalRequests {
 public:
  // `slot` counts the connection among the streams.
  LocalRequests(const Backend& backend, Caller& caller, const metrics::Share& slot)
      : backend_(backend), caller_(caller), slot_(slot) {}

  static bool IsRequest(std::string_view text);

  // Nothing for a request that has no answer.
  std::optional<absl::StatusOr<wire::Packet>> Serve(const wire::Packet& packet);
  // Closes the pool of segments if its lease has run out. Returns when to ask again.
  engine::Clock::time_point ExpireSegments();
  // False until the caller has been let in. Its connection is not worth keeping before.
  bool is_admitted() const { return is_admitted_; }

 private:
  using Words = std::span<const std::string_view>;

  absl::Status Admit(Request& request);
  absl::Status Map(Request& request, Words words, wire::Packet& answer);
  absl::Status ServeSegments(Exchange& call, Words words, wire::Packet& answer);

  const Backend& backend_;
  Caller& caller_;
  const metrics::Share& slot_;
  bool is_admitted_ = false;

  std::shared_ptr<SegmentPool> pool_;

  struct Holds {
    std::shared_ptr<const void> hold;
    int64_t count = 0;
  };
  std::map<std::pair<std::string, std::string>, Holds> holds_;  // By sharing key and weight id.
};

}  // namespace quantd::rpc
