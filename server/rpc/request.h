// What every request goes through, whichever way it came: the checks before it is parsed, its
// handler, the metrics and the log.

#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "quantd/v1/service.pb.h"
#include "server/access/credentials.h"
#include "server/engine/engine.h"
#include "server/health.h"
#include "server/metrics/metrics.h"
#include "server/metrics/traffic.h"
#include "server/rpc/exchange.h"
#include "server/rpc/options.h"
#include "server/tracing/tracer.h"

namespace quantd::rpc {

// The parts of the daemon that serve requests. They must outlive every server that is given them.
struct Backend {
  engine::Engine& engine;
  metrics::Metrics& metrics;
  metrics::Traffic& traffic;
  const access::Credentials& credentials;
  const Health& health;
  Options options;
  tracing::Tracer* tracer = nullptr;  // Null while tracing is off.
  SegmentTable* segments = nullptr;   // Null if there can be none.
};

// Whoever is at the other end of a gRPC stream, a local link or an HTTP request.
class Caller {
 public:
  virtual bool HasGone() const = 0;
  // For the log.
  virtual std::string Address() const = 0;

  // Takes up gRPC's metadata or HTTP's headers. `value_of` gives nothing for one that is absent.
  void ReadMetadata(const Backend& backend,
                    absl::FunctionRef<std::string_view(std::string_view key)> value_of);

  std::optional<access::TokenDigest> token;
  std::string request_id;   // Empty if the caller gave none.
  std::string traceparent;  // These two are read only while tracing is on.
  std::string tracestate;
  std::string segments;  // Its offer of room for results.
  engine::Clock::time_point deadline = engine::Clock::time_point::max();
  bool takes_json = false;  // It cannot read buffers, so it gets larger results inline.
  // These two are set when a tenant's stream is admitted.
  engine::TenantUsage* usage = nullptr;
  metrics::Share tenants_slot;

 protected:
  ~Caller() = default;
};

// Whether `caller` has a token that is valid now, if the daemon wants one.
absl::Status Authenticate(const Backend& backend, const Caller& caller);
// Whether `caller` may open a StreamGemm or a local link, which is counted as `slot`.
absl::Status AdmitStream(const Backend& backend, Caller& caller, const metrics::Share& slot);

// One request, from its arrival until Finish. A drain waits for these.
class Request {
 public:
  // `rpc` labels the metrics, and is in static storage.
  Request(const Backend& backend, std::string_view rpc, Caller& caller);
  // Not inline, or the linker could take the copy of a file that is compiled without optimization.
  ~Request();

  // Whether the daemon takes the request. Looks at none of its bytes.
  absl::Status Admit();
  // The same for one that has a stream to itself, which is counted as `slot`.
  absl::Status Admit(const metrics::Share& slot);
  // For a request that lasts: its token may have been withdrawn or changed.
  absl::Status Reauthenticate();
  // Whether the caller may create and delete weights.
  absl::Status CheckMayWrite() const;

  // Holds `bytes` of the memory for requests, in place of what it held, unless that is too much.
  absl::Status HoldMemory(int64_t bytes);
  // Holds no more than `bytes` of it from now on.
  void ReduceMemory(int64_t bytes);
  // Parses within the memory for requests, which it holds until the next Parse or the end.
  absl::Status Parse(const absl::Cord& bytes, google::protobuf::Message& message);

  // Brings the deadline forward to so long after the arrival.
  void LimitTo(double seconds);
  // For one of the requests on a stream: takes up what it says about itself. `message` must
  // outlive Run.
  void Identify(const v1::StreamGemmRequest& message, uint64_t number);
  // For a transfer, whose time is its caller's doing: it is never a slow call.
  void SetPacedByCaller() { paced_by_caller_ = true; }

  // Runs a handler, and keeps the buffers that it made if it succeeds.
  absl::Status Run(absl::FunctionRef<absl::Status(Exchange&)> handler) {
    return EndRun(RunStep(handler));
  }
  // The same for a handler of several steps, which share their Exchange. EndRun takes the outcome.
  absl::Status RunStep(absl::FunctionRef<absl::Status(Exchange&)> step);
  absl::Status EndRun(const absl::Status& status);

  // Records the request, and describes it in `run` unless that is null. Returns `status`, with a
  // message that is valid UTF-8 and short enough for gRPC's metadata.
  absl::Status Finish(const absl::Status& status, v1::RunInfo* run = nullptr);

  const std::string& id() const { return id_; }

 private:
  absl::Status CheckWanted() const;
  const engine::Tenant* tenant() const {
    return grant_ && grant_->tenant ? &*grant_->tenant : nullptr;
  }
  void WriteAuditLog(const engine::WeightChange& change) const;
  void WriteLog(const absl::Status& status, double seconds, bool slow) const;
  void StartTrace(std::string_view traceparent, std::string_view tracestate);
  void EndTrace(const absl::Status& status);

  const Backend& backend_;
  const std::string_view rpc_;
  Caller& caller_;
  std::shared_ptr<const access::Grant> grant_;  // Null if the caller has none.
  const metrics::Share running_;
  metrics::Share tenants_running_;
  const engine::Clock::time_point arrival_ = engine::Clock::now();
  std::optional<engine::Clock::time_point> start_;  // When its first message was there.
  engine::Clock::time_point deadline_;
  bool paced_by_caller_ = false;
  std::string id_;
  std::string_view segments_ = caller_.segments;
  metrics::Share memory_;
  metrics::Share tenants_memory_;
  engine::RunInfo run_;
  std::unique_ptr<tracing::TracedCall> trace_;  // Null unless it is traced.
  std::optional<Exchange> call_;                // While a handler runs.
};

}  // namespace quantd::rpc
