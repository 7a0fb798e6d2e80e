// The server's side of one gRPC call, as bytes, for coroutines.
//
// Every method is served as a stream in both directions, which is the same on the wire. So a caller
// is authenticated before its request is read, and a caller that stalls holds no thread.

#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <condition_variable>
#include <coroutine>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "server/rpc/pollers.h"
#include "server/rpc/request.h"

namespace quantd::rpc {

// A coroutine that starts at once and cleans up after itself. It goes on, after each co_await, on
// whichever thread polled the event, so it takes its arguments by value.
struct Task {
  struct promise_type {  // NOLINT(readability-identifier-naming)
    Task get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

// A message on its way out.
struct Outgoing {
  grpc::ByteBuffer bytes;
  metrics::Share unsent;
  metrics::Share tenants_unsent;
};

class Stream;

// All streams, and what they share. Thread-safe.
class StreamTable {
 public:
  StreamTable(const Backend& backend, grpc::ServerCompletionQueue& queue, Pollers& pollers)
      : backend_(backend), queue_(queue), pollers_(pollers) {}

  std::shared_ptr<Stream> Add();
  // Cancels the streams that have waited too long for their callers.
  void CancelStalled();
  // Runs what each stream gave to OnDrain.
  void AnnounceDrain();
  void AwaitEmpty();

 private:
  friend class Stream;

  std::vector<std::shared_ptr<Stream>> Snapshot();

  const Backend& backend_;
  grpc::ServerCompletionQueue& queue_;
  Pollers& pollers_;
  std::mutex mutex_;
  std::condition_variable emptied_;
  std::list<std::weak_ptr<Stream>> streams_;  // Guarded by mutex_.
};

// One read and one other operation may be under way at a time.
class Stream final : public Caller, public std::enable_shared_from_this<Stream> {
 public:
  using Wire = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  // Does nothing until it is awaited. Yields false if the stream has ended.
  class [[nodiscard]] Operation final : Pollers::Event {
   public:
    bool await_ready() const { return false; }
    void await_suspend(std::coroutine_handle<> coroutine);
    bool await_resume() const { return ok_; }

   private:
    friend class Stream;
    using Start = std::function<void(Stream& stream, void* tag)>;
    using Since = std::atomic<engine::Clock::time_point>;

    Operation(Stream& stream, Since* since, Start start)
        : stream_(stream), since_(since), start_(std::move(start)) {}
    void Complete(bool ok) override;

    Stream& stream_;
    Since* since_;  // Null if it may take any time.
    Start start_;
    std::coroutine_handle<> coroutine_;
    bool ok_ = false;
  };

  // For StreamTable::Add only.
  explicit Stream(StreamTable& table) : table_(table) {}

  // Waits for a caller. `ask` passes its arguments on to gRPC.
  using Ask = std::function<void(grpc::ServerContext*, Wire*, grpc::ServerCompletionQueue*, void*)>;
  Operation Accept(const Ask& ask);
  // Must follow, with what that yielded.
  void Accepted(bool ok);

  // The message is then for TakeMessage. Unless `may_idle`, it must come within the stall timeout.
  Operation Read(bool may_idle = false);
  absl::Cord TakeMessage();

  Outgoing Serialize(const google::protobuf::Message& message) const;
  // For a message that is bytes already.
  Outgoing Count(grpc::ByteBuffer bytes) const;
  // `message` must live until the operation ends. Sending a `bulk` one may take a while.
  Operation Write(const Outgoing& message, bool bulk = false);
  Operation WriteAndFinish(const Outgoing& message);
  // A failure carries `request_id` to the caller.
  Operation Finish(const absl::Status& status, const std::string& request_id = "");
  Operation Sleep(std::chrono::milliseconds time);

  // `action` may run on any thread, and more than once.
  void OnDrain(std::function<void()> action);

  bool HasGone() const override { return gone_.load(std::memory_order_relaxed); }
  std::string Address() const override { return context_.peer(); }

  const Backend& backend() const { return table_.backend_; }
  Pollers& pollers() const { return table_.pollers_; }
  // This stream's part of the open ones.
  const metrics::Share& slot() const { return slot_; }
  void GiveUpSlot() { slot_ = {}; }

 private:
  friend class StreamTable;

  // The end of the call, by either side. The stream lives until gRPC has told of it.
  struct End final : Pollers::Event {
    void Complete(bool ok) override;
    std::shared_ptr<Stream> stream;
  };

  static constexpr engine::Clock::time_point kNever = engine::Clock::time_point::max();

  StreamTable& table_;
  grpc::ServerContext context_;
  Wire wire_{&context_};
  grpc::ByteBuffer incoming_;
  grpc::Status status_;
  std::optional<grpc::Alarm> alarm_;
  End end_;
  metrics::Share slot_;
  std::atomic<bool> gone_ = false;
  Operation::Since reading_since_ = kNever;
  Operation::Since writing_since_ = kNever;
  std::function<void()> on_drain_;  // Guarded by the table's mutex.
};

}  // namespace quantd::rpc
