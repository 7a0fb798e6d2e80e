#include "server/rpc/request.h"

#include <utf8_validity.h>

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "formats/byte_text.h"
#include "formats/status.h"
#include "server/engine/random_id.h"
#include "server/log.h"
#include "server/rpc/parse.h"
#include "wire/metadata.h"

namespace quantd::rpc {
namespace {

// A message travels percent-encoded, at up to thrice its size, and clients take 8 KiB of metadata.
constexpr size_t kMaxMessageBytes = 2000;
constexpr double kMaxTimeoutSeconds = 1e9;
constexpr size_t kMaxRequestIdBytes = 128;
// For each byte of a result in JSON: itself, its message, and up to 16 characters for a float.
constexpr int64_t kJsonReplyGrowth = 6;

// Unlike those of other daemons, and short enough to need no allocation.
std::string NewRequestId() {
  static const std::string kPrefix = engine::RandomId().substr(0, 6);
  static std::atomic<uint64_t> count = 0;
  return absl::StrCat(kPrefix, "-", absl::Hex(++count));
}

std::string_view BearerToken(std::string_view authorization) {
  if (!absl::StartsWithIgnoreCase(authorization, wire::kBearer)) return "";
  return absl::StripAsciiWhitespace(authorization.substr(wire::kBearer.size()));
}

bool IsRequestId(std::string_view text) {
  return !text.empty() && text.size() <= kMaxRequestIdBytes &&
         std::ranges::all_of(text, absl::ascii_isprint);
}

absl::Status Shortened(const absl::Status& status) {
  std::string_view text = status.message().substr(0, kMaxMessageBytes);
  text = text.substr(0, utf8_range::SpanStructurallyValid(text));
  if (text.size() == status.message().size()) return status;
  return {status.code(), absl::StrCat(text, "...")};
}

absl::Status Busy(std::string_view state, std::string_view flag) {
  return absl::ResourceExhaustedError(
      absl::StrCat(state, "; try again later, or raise the daemon's ", flag));
}

absl::Status CheckServing(const Health& health) {
  if (!health.stopping()) return absl::OkStatus();
  return absl::UnavailableError(health.state() == Health::State::kFaulted
                                    ? "the daemon has lost a device and is stopping; try another"
                                    : "the daemon is shutting down; try another");
}

// What an operator should see without asking: not the mistakes of callers.
LogLevel LevelOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInternal:
    case absl::StatusCode::kDataLoss:
    case absl::StatusCode::kUnknown:
      return LogLevel::kError;
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
      return LogLevel::kWarning;
    case absl::StatusCode::kOk:
      return LogLevel::kDebug;
    default:
      return LogLevel::kInfo;
  }
}

absl::Status CheckGrant(const Backend& backend, const Caller& caller, const access::Grant* grant) {
  if (grant != nullptr) return absl::OkStatus();
  if (backend.credentials.trusts_no_authority()) {
    return absl::UnauthenticatedError(
        "the daemon's --tls-client-ca holds no certificate, so nobody may call; add one to it");
  }
  return absl::UnauthenticatedError(
      caller.token ? "the token is not one of the daemon's; use one from its --token-file"
                   : "the daemon wants a token; send the metadata `authorization: Bearer TOKEN`");
}

// Whether `own` took a tenant past its fair share of `limit`, of which `total` is in use with it.
bool ExceedsFairShare(const metrics::Share& own, int64_t total, int64_t limit) {
  return own.Exceeds(engine::FairShare(own.others() + own.amount(), limit - total));
}

// Counts a stream among its tenant's, if it has one. At most `most` may be open in all.
absl::Status TakeTenantsSlot(const Backend& backend, const access::Grant& grant, int64_t most,
                             Caller& caller) {
  if (!grant.tenant) return absl::OkStatus();
  caller.usage = grant.tenant->usage;
  metrics::Share slot(caller.usage->open_streams, 1);
  if (ExceedsFairShare(slot, backend.traffic.open_streams, most)) {
    return grant.tenant->OverShare(absl::StrCat("may have ", slot.others(), " streams open"),
                                   "close some", "--max-streams");
  }
  caller.tenants_slot = std::move(slot);
  return absl::OkStatus();
}

}  // namespace

void Caller::ReadMetadata(const Backend& backend,
                          absl::FunctionRef<std::string_view(std::string_view key)> value_of) {
  token = backend.credentials.Remember(BearerToken(value_of(wire::kAuthorizationKey)));
  if (const std::string_view id = value_of(wire::kCallersRequestIdKey); IsRequestId(id)) {
    request_id = id;
  }
  segments = value_of(wire::kSegmentsKey);
  if (backend.tracer == nullptr) return;
  traceparent = value_of(wire::kTraceParentKey);
  tracestate = value_of(wire::kTraceStateKey);
}

absl::Status Authenticate(const Backend& backend, const Caller& caller) {
  return CheckGrant(backend, caller, backend.credentials.GrantOf(caller.token).get());
}

absl::Status AdmitStream(const Backend& backend, Caller& caller, const metrics::Share& slot) {
  const std::shared_ptr<const access::Grant> grant = backend.credentials.GrantOf(caller.token);
  ABSL_RETURN_IF_ERROR(CheckGrant(backend, caller, grant.get()));
  ABSL_RETURN_IF_ERROR(CheckServing(backend.health));
  // These may stay open and idle indefinitely, so they leave room for unary calls, to which clients
  // fall back.
  const int64_t most = backend.options.max_streams - backend.options.max_streams / 4;
  if (!slot.Exceeds(most)) return TakeTenantsSlot(backend, *grant, most, caller);
  return Busy(absl::StrCat(most, " streams are open, and the rest are for unary calls"),
              "--max-streams");
}

Request::Request(const Backend& backend, std::string_view rpc, Caller& caller)
    : backend_(backend),
      rpc_(rpc),
      caller_(caller),
      grant_(backend.credentials.GrantOf(caller.token)),
      running_(backend.traffic.running_calls, 1),
      deadline_(caller.deadline),
      id_(caller.request_id.empty() ? NewRequestId() : caller.request_id) {
  if (backend.tracer != nullptr) StartTrace(caller.traceparent, caller.tracestate);
}

Request::~Request() = default;

absl::Status Request::Admit() {
  ABSL_RETURN_IF_ERROR(CheckGrant(backend_, caller_, grant_.get()));
  ABSL_RETURN_IF_ERROR(CheckServing(backend_.health));
  const Options& options = backend_.options;
  const metrics::Traffic& traffic = backend_.traffic;
  if (const engine::Tenant* tenant = this->tenant()) {
    tenants_running_ = {tenant->usage->running_calls, 1};
    if (ExceedsFairShare(tenants_running_, traffic.running_calls, options.max_calls)) {
      return tenant->OverShare(
          absl::StrCat("may have ", tenants_running_.others(), " calls running"), "try again later",
          "--max-calls");
    }
    const int64_t unsent = tenant->usage->unsent_bytes;
    const int64_t most = engine::FairShare(unsent, options.max_unsent_bytes - traffic.unsent_bytes);
    if (unsent > most) {
      return tenant->OverShare(absl::StrCat("may leave ", ByteText(most), " of replies unread"),
                               "read them", "--max-unsent-bytes");
    }
  }
  if (running_.Exceeds(options.max_calls)) {
    return Busy(absl::StrCat(options.max_calls, " calls are running"), "--max-calls");
  }
  if (traffic.unsent_bytes <= options.max_unsent_bytes) return absl::OkStatus();
  return Busy(absl::StrCat("more than ", ByteText(options.max_unsent_bytes),
                           " of replies wait for their callers to read them"),
              "--max-unsent-bytes");
}

absl::Status Request::Admit(const metrics::Share& slot) {
  ABSL_RETURN_IF_ERROR(Admit());
  const int64_t most = backend_.options.max_streams;
  if (!slot.Exceeds(most)) return TakeTenantsSlot(backend_, *grant_, most, caller_);
  return Busy(absl::StrCat(most, " streams are open"), "--max-streams");
}

absl::Status Request::Reauthenticate() {
  std::shared_ptr<const access::Grant> grant = backend_.credentials.GrantOf(caller_.token);
  ABSL_RETURN_IF_ERROR(CheckGrant(backend_, caller_, grant.get()));
  grant_ = std::move(grant);
  return absl::OkStatus();
}

absl::Status Request::CheckMayWrite() const {
  if (grant_->role == access::Role::kReadWrite) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "the token is read-only; use a read-write one to create or delete a weight");
}

absl::Status Request::HoldMemory(int64_t bytes) {
  memory_ = {};
  tenants_memory_ = {};
  const int64_t most = backend_.options.max_request_bytes;
  metrics::Share memory(backend_.traffic.request_bytes, bytes);
  metrics::Share tenants_memory;
  if (const engine::Tenant* tenant = this->tenant()) {
    tenants_memory = {tenant->usage->request_bytes, bytes};
    if (ExceedsFairShare(tenants_memory, memory.others() + bytes, most)) {
      const int64_t own = tenants_memory.others();
      return tenant->OverShare(
          absl::StrCat("may have ", ByteText(engine::FairShare(own, most - memory.others())),
                       " in requests"),
          "try again later", "--max-request-bytes");
    }
  }
  if (memory.Exceeds(most)) {
    return Busy(absl::StrCat("with this one, requests would hold more than ", ByteText(most)),
                "--max-request-bytes");
  }
  memory_ = std::move(memory);
  tenants_memory_ = std::move(tenants_memory);
  return absl::OkStatus();
}

void Request::ReduceMemory(int64_t bytes) {
  if (bytes >= memory_.amount()) return;
  memory_ = {backend_.traffic.request_bytes, bytes};
  if (const engine::Tenant* tenant = this->tenant()) {
    tenants_memory_ = {tenant->usage->request_bytes, bytes};
  }
}

absl::Status Request::Parse(const absl::Cord& bytes, google::protobuf::Message& message) {
  if (!start_) start_ = engine::Clock::now();
  ABSL_ASSIGN_OR_RETURN(const int64_t overhead, ParseOverhead(bytes, *message.GetDescriptor()));
  // The bytes and their parsed copy.
  ABSL_RETURN_IF_ERROR(HoldMemory(2 * static_cast<int64_t>(bytes.size()) + overhead));
  return ParseMeasured(bytes, message);
}

void Request::LimitTo(double seconds) {
  const std::chrono::duration<double> time(std::min(seconds, kMaxTimeoutSeconds));
  deadline_ = std::min(deadline_, arrival_ + std::chrono::ceil<engine::Clock::duration>(time));
}

void Request::Identify(const v1::StreamGemmRequest& message, uint64_t number) {
  segments_ = message.segments();
  if (IsRequestId(message.request_id())) {
    id_ = message.request_id();
  } else if (!caller_.request_id.empty()) {
    absl::StrAppend(&id_, "/", number);
  }
  if (backend_.tracer != nullptr && !message.traceparent().empty()) {
    StartTrace(message.traceparent(), message.tracestate());
  }
}

absl::Status Request::CheckWanted() const {
  if (deadline_ != engine::Clock::time_point::max() && deadline_ <= engine::Clock::now()) {
    return absl::DeadlineExceededError("the call's deadline has passed");
  }
  return caller_.HasGone() ? absl::CancelledError("the call was cancelled") : absl::OkStatus();
}

absl::Status Request::RunStep(absl::FunctionRef<absl::Status(Exchange&)> step) {
  if (!call_) {
    if (trace_ != nullptr) trace_->parsed = engine::Clock::now();
    call_.emplace(backend_.engine, [this] { return CheckWanted(); }, tenant());
    if (backend_.segments != nullptr) call_->AllowSegments(*backend_.segments, segments_);
    if (caller_.takes_json) {
      call_->AllowInline(backend_.engine.limits().max_message_bytes,
                         [this, held = memory_.amount()](int64_t bytes) {
                           return HoldMemory(held + kJsonReplyGrowth * bytes);
                         });
    }
  }
  try {
    return step(*call_);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the host is out of memory; send a smaller request");
  }
}

absl::Status Request::EndRun(const absl::Status& status) {
  if (!call_) return status;
  run_ = std::move(call_->run());
  absl::Status outcome = status.ok() ? call_->Commit() : status;
  call_.reset();
  return outcome;
}

absl::Status Request::Finish(const absl::Status& status, v1::RunInfo* run) {
  const double seconds = engine::SecondsSince(start_.value_or(arrival_));
  const bool slow = !paced_by_caller_ && seconds >= backend_.options.slow_call.count();
  backend_.metrics.Record(rpc_, tenant(), status.code(), seconds, slow, run_);
  if (run_.change) WriteAuditLog(*run_.change);
  WriteLog(status, seconds, slow);
  if (trace_ != nullptr) EndTrace(status);
  if (!status.ok()) return Shortened(status);
  if (run != nullptr) {
    run->set_device(run_.device);
    run->set_kernel(run_.trace.kernel);
    run->set_queue_seconds(run_.queue_seconds);
    run->set_load_seconds(run_.load_seconds);
    run->set_copy_in_seconds(run_.trace.copy_in_seconds);
    run->set_kernel_seconds(run_.trace.kernel_seconds);
    run->set_copy_out_seconds(run_.trace.copy_out_seconds);
    run->set_total_seconds(seconds);
    run->set_batch_calls(run_.batch_calls);
    run->set_request_id(id_);
    for (std::string& id : run_.weight_ids) run->add_weight_ids(std::move(id));
  }
  return status;
}

// A caller without credentials must not crowd the others' traces out of the queue.
void Request::StartTrace(std::string_view traceparent, std::string_view tracestate) {
  trace_.reset();
  if (grant_ == nullptr) return;
  if (std::optional<tracing::Context> context = backend_.tracer->Sample(traceparent, tracestate)) {
    trace_ = std::make_unique<tracing::TracedCall>(*std::move(context), rpc_);
  }
}

void Request::EndTrace(const absl::Status& status) {
  const std::unique_ptr<tracing::TracedCall> call = std::move(trace_);
  call->request_id = id_;
  call->caller = grant_->caller;
  call->peer = caller_.Address();
  call->status = Shortened(status);
  call->run = run_;
  call->run.weight_ids.resize(std::min<size_t>(run_.weight_ids.size(), 1));
  call->run.weight_ids.shrink_to_fit();  // A chain may have thousands.
  call->arrival = arrival_;
  if (!paced_by_caller_) call->received = start_;
  call->end = engine::Clock::now();
  backend_.tracer->Record(std::move(*call));
}

// Never throttled: no flood of other lines may hide a change.
void Request::WriteAuditLog(const engine::WeightChange& change) const {
  constexpr std::string_view kEvents[] = {"weight_created", "weight_replaced", "weight_deleted"};
  if (!LogsAt(LogLevel::kInfo)) return;
  std::vector<LogField> fields = {{"request_id", id_},        {"rpc", rpc_},
                                  {"caller", grant_->caller}, {"peer", caller_.Address()},
                                  {"name", change.name},      {"id", change.id}};
  if (!change.replaced_id.empty()) fields.emplace_back("replaced_id", change.replaced_id);
  Log(LogLevel::kInfo, kEvents[static_cast<int>(change.kind)], fields);
}

void Request::WriteLog(const absl::Status& status, double seconds, bool slow) const {
  const LogLevel level =
      std::max(LevelOf(status.code()), slow ? LogLevel::kWarning : LogLevel::kDebug);
  if (!LogsAt(level)) return;
  std::vector<LogField> fields = {{"request_id", id_},
                                  {"rpc", rpc_},
                                  {"status", absl::StatusCodeToString(status.code())},
                                  {"peer", caller_.Address()},
                                  {"seconds", seconds}};
  if (grant_ != nullptr) fields.emplace_back("caller", grant_->caller);
  if (trace_ != nullptr) {
    fields.emplace_back("trace_id", absl::BytesToHexString(trace_->context.trace_id));
  }
  if (!run_.device.empty()) {
    fields.insert(fields.end(), {{"device", run_.device},
                                 {"kernel", run_.trace.kernel},
                                 {"scheme", run_.scheme},
                                 {"work", run_.work},
                                 {"batch_calls", run_.batch_calls},
                                 {"queue_seconds", run_.queue_seconds},
                                 {"load_seconds", run_.load_seconds},
                                 {"copy_in_seconds", run_.trace.copy_in_seconds},
                                 {"kernel_seconds", run_.trace.kernel_seconds},
                                 {"copy_out_seconds", run_.trace.copy_out_seconds}});
  }
  if (!status.ok()) fields.emplace_back("message", Shortened(status).message());
  LogThrottled(level, slow ? "slow_call" : "call", std::move(fields));
}

}  // namespace quantd::rpc
