#include "server/rpc/stream.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "server/log.h"
#include "wire/metadata.h"
#include "wire/raw_messages.h"

namespace quantd::rpc {
namespace {

using engine::Clock;

// While too many replies are unsent, a caller who does not read its reply is cancelled after this
// long.
constexpr std::chrono::duration<double> kCrowdedStallTimeout = std::chrono::seconds(1);

std::string_view Metadata(const grpc::ServerContext& context, std::string_view key) {
  const auto found = context.client_metadata().find({key.data(), key.size()});
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

}  // namespace

std::shared_ptr<Stream> StreamTable::Add() {
  auto fresh = std::make_unique<Stream>(*this);
  const std::scoped_lock lock(mutex_);
  const auto place = streams_.emplace(streams_.end());
  std::shared_ptr<Stream> stream(fresh.release(), [this, place](const Stream* ended) {
    delete ended;
    const std::scoped_lock lock(mutex_);
    streams_.erase(place);
    if (streams_.empty()) emptied_.notify_all();
  });
  *place = stream;
  return stream;
}

std::vector<std::shared_ptr<Stream>> StreamTable::Snapshot() {
  std::vector<std::shared_ptr<Stream>> streams;
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<Stream>& entry : streams_) {
    if (std::shared_ptr<Stream> stream = entry.lock()) streams.push_back(std::move(stream));
  }
  return streams;
}

void StreamTable::CancelStalled() {
  const std::chrono::duration<double> timeout = backend_.options.stall_timeout;
  const bool crowded = backend_.traffic.unsent_bytes > backend_.options.max_unsent_bytes;
  const auto write_timeout = crowded ? std::min(timeout, kCrowdedStallTimeout) : timeout;
  const Clock::time_point now = Clock::now();
  for (const std::shared_ptr<Stream>& stream : Snapshot()) {
    const bool unread = now - stream->writing_since_.load() > write_timeout;
    const bool unwritten = now - stream->reading_since_.load() > timeout;
    if (!(unread || unwritten) || stream->gone_.exchange(true)) continue;
    ++backend_.traffic.stalled_streams;
    LogThrottled(LogLevel::kWarning, "stalled_stream",
                 {{"peer", stream->Address()},
                  {"message", unread ? "the caller does not read its replies"
                                     : "the caller does not send its request"}});
    stream->context_.TryCancel();
  }
}

void StreamTable::AnnounceDrain() {
  for (const std::shared_ptr<Stream>& stream : Snapshot()) {
    std::unique_lock lock(mutex_);
    const std::function<void()> action = stream->on_drain_;
    lock.unlock();
    if (action) action();
  }
}

void StreamTable::AwaitEmpty() {
  std::unique_lock lock(mutex_);
  emptied_.wait(lock, [&] { return streams_.empty(); });
}

// Another thread may resume the coroutine, and end it, before `start` has returned.
void Stream::Operation::await_suspend(std::coroutine_handle<> coroutine) {
  coroutine_ = coroutine;
  if (since_ != nullptr) *since_ = Clock::now();
  const std::shared_ptr<Stream> stream = stream_.shared_from_this();
  const Start start = std::move(start_);
  start(*stream, static_cast<Pollers::Event*>(this));
}

void Stream::Operation::Complete(bool ok) {
  if (since_ != nullptr) *since_ = kNever;
  ok_ = ok;
  coroutine_.resume();
}

void Stream::End::Complete(bool /*ok*/) {
  const std::shared_ptr<Stream> last = std::move(stream);
  last->gone_ = true;
}

Stream::Operation Stream::Accept(const Ask& ask) {
  end_.stream = shared_from_this();
  context_.AsyncNotifyWhenDone(static_cast<Pollers::Event*>(&end_));
  return {*this, nullptr, [&ask](Stream& stream, void* tag) {
            ask(&stream.context_, &stream.wire_, &stream.table_.queue_, tag);
          }};
}

void Stream::Accepted(bool ok) {
  if (!ok) {
    end_.stream.reset();  // gRPC sends no done event for a call that never began.
    return;
  }
  slot_ = {backend().traffic.open_streams, 1};
  ReadMetadata(backend(), [this](std::string_view key) { return Metadata(context_, key); });
  const auto left = context_.deadline() - std::chrono::system_clock::now();
  if (left < std::chrono::years(1)) deadline = Clock::now() + left;
}

Stream::Operation Stream::Read(bool may_idle) {
  return {*this, may_idle ? nullptr : &reading_since_,
          [](Stream& stream, void* tag) { stream.wire_.Read(&stream.incoming_, tag); }};
}

absl::Cord Stream::TakeMessage() { return wire::TakeCord(incoming_); }

Outgoing Stream::Serialize(const google::protobuf::Message& message) const {
  const size_t size = message.ByteSizeLong();
  grpc::Slice slice(size);
  std::ignore = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return Count({&slice, 1});
}

Outgoing Stream::Count(grpc::ByteBuffer bytes) const {
  const auto size = static_cast<int64_t>(bytes.Length());
  Outgoing outgoing{.unsent = {backend().traffic.unsent_bytes, size},
                    .tenants_unsent = usage == nullptr ? metrics::Share()
                                                       : metrics::Share(usage->unsent_bytes, size)};
  outgoing.bytes.Swap(&bytes);
  return outgoing;
}

Stream::Operation Stream::Write(const Outgoing& message, bool bulk) {
  return {*this, &writing_since_, [&message, bulk](Stream& stream, void* tag) {
            std::optional<Pollers::Away> away;
            if (bulk) away.emplace(stream.pollers());
            stream.wire_.Write(message.bytes, tag);
          }};
}

Stream::Operation Stream::WriteAndFinish(const Outgoing& message) {
  return {*this, &writing_since_, [&message](Stream& stream, void* tag) {
            stream.wire_.WriteAndFinish(message.bytes, {}, grpc::Status::OK, tag);
          }};
}

Stream::Operation Stream::Finish(const absl::Status& status, const std::string& request_id) {
  status_ = {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
  if (!status.ok() && !request_id.empty()) {
    context_.AddTrailingMetadata(wire::kRequestIdKey, request_id);
  }
  return {*this, &writing_since_,
          [](Stream& stream, void* tag) { stream.wire_.Finish(stream.status_, tag); }};
}

Stream::Operation Stream::Sleep(std::chrono::milliseconds time) {
  return {*this, nullptr, [time](Stream& stream, void* tag) {
            stream.alarm_.emplace().Set(&stream.table_.queue_,
                                        std::chrono::system_clock::now() + time, tag);
          }};
}

void Stream::OnDrain(std::function<void()> action) {
  const std::scoped_lock lock(table_.mutex_);
  on_drain_ = std::move(action);
}

}  // namespace quantd::rpc
