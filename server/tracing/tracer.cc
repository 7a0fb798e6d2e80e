#include "server/tracing/tracer.h"

#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "server/log.h"

namespace quantd::tracing {
namespace {

constexpr std::chrono::seconds kStopPatience(2);
constexpr std::chrono::milliseconds kFirstPause(250);
constexpr int kRetries = 4;

// From 0 to 1. It takes the last seven bytes, which W3C Trace Context wants random, so that all
// replicas decide alike on the calls of one trace.
double LotOf(std::string_view trace_id) {
  uint64_t number = 0;
  for (const unsigned char byte : trace_id.substr(kTraceIdBytes - 7)) number = number << 8 | byte;
  return std::ldexp(static_cast<double>(number >> 3), -53);
}

}  // namespace

Tracer::Tracer(Settings settings, Sender sender)
    : settings_(std::move(settings)), sender_(std::move(sender)), thread_([this] { Run(); }) {}

Tracer::~Tracer() { Stop(); }

std::optional<Context> Tracer::Sample(std::string_view traceparent,
                                      std::string_view tracestate) const {
  std::optional<Context> context = Context::Parse(traceparent, tracestate);
  if (context && settings_.follows_parent) return context->is_sampled ? context : std::nullopt;
  if (settings_.sampled_share == 0) return std::nullopt;
  if (!context) context = Context{.trace_id = NewId(kTraceIdBytes)};
  return LotOf(context->trace_id) < settings_.sampled_share ? context : std::nullopt;
}

void Tracer::Record(TracedCall call) {
  const std::scoped_lock lock(mutex_);
  if (stop_by_ || std::ssize(queue_) >= settings_.max_queued_calls) {
    ++dropped_;
    return;
  }
  queue_.push_back(std::move(call));
  if (std::ssize(queue_) == settings_.max_batch_calls) changed_.notify_all();
}

bool Tracer::Stop() {
  std::unique_lock lock(mutex_);
  const auto deadline = stop_by_.value_or(engine::Clock::now() + kStopPatience);
  stop_by_ = deadline;
  changed_.notify_all();
  return changed_.wait_until(lock, deadline, [&] { return has_ended_; });
}

void Tracer::Run() {
  pthread_setname_np(pthread_self(), "quantd-traces");
  bool is_failing = false;
  for (std::vector<TracedCall> batch; !(batch = AwaitBatch()).empty();) {
    const absl::Status status = Export(batch);
    (status.ok() ? exported_ : dropped_) += std::ssize(batch);
    if (std::exchange(is_failing, !status.ok()) || status.ok()) continue;
    Log(LogLevel::kWarning, "trace_export_failed",
        {{"collector", settings_.collector.Origin()}, {"message", status.message()}});
  }
  const std::scoped_lock lock(mutex_);
  has_ended_ = true;
  changed_.notify_all();
}

std::vector<TracedCall> Tracer::AwaitBatch() {
  std::unique_lock lock(mutex_);
  const auto is_due = [&] { return stop_by_ || std::ssize(queue_) >= settings_.max_batch_calls; };
  while (!changed_.wait_for(lock, settings_.delay, is_due) && queue_.empty()) {
  }
  const auto end = queue_.begin() + std::min(std::ssize(queue_), settings_.max_batch_calls);
  std::vector batch(std::move_iterator(queue_.begin()), std::move_iterator{end});
  queue_.erase(queue_.begin(), end);
  return batch;
}

absl::Status Tracer::Export(const std::vector<TracedCall>& batch) {
  const std::string body = EncodeExport(batch, settings_.resource);
  for (int retry = 0;; ++retry) {
    const absl::StatusOr<std::string> answer = sender_(body);
    if (answer.ok()) return CheckExportAnswer(*answer);
    if (!absl::IsUnavailable(answer.status()) || retry == kRetries) return answer.status();
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, kFirstPause * (1 << retry), [&] { return stop_by_.has_value(); })) {
      return answer.status();
    }
  }
}

}  // namespace quantd::tracing
