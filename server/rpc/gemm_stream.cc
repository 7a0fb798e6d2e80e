// StreamGemm. Each request runs on the thread that read it, after the next read has begun, unless
// it has to wait for its device.

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "server/rpc/methods.h"
#include "server/rpc/streamed_gemm.h"
#include "wire/raw_messages.h"
#include "wire/stack_arena.h"

namespace quantd::rpc {
namespace {

// A stream that has this much unanswered or unsent is not read, which makes its caller wait.
constexpr int kMaxPendingRequests = 64;
constexpr size_t kMaxUnsentBytes = 4 << 20;

struct GemmStream {
  GemmStream(std::shared_ptr<Stream> stream, std::string_view name)
      : stream(std::move(stream)), name(name) {}

  const std::shared_ptr<Stream> stream;
  const std::string_view name;

  std::mutex mutex;              // Guards what follows.
  int pending = 0;               // Requests whose replies have not left.
  std::deque<Outgoing> replies;  // Whoever adds the first one writes them all.
  size_t unsent_bytes = 0;
  bool reading = false;
  bool closing = false;  // It ends with `ending` once nothing is pending.
  bool finished = false;
  absl::Status ending;
};

using Lock = std::unique_lock<std::mutex>;

Task ServeNext(std::shared_ptr<GemmStream> self);

Task Finish(std::shared_ptr<Stream> stream, absl::Status status, std::string request_id) {
  co_await stream->Finish(status, request_id);
}

void Close(GemmStream& self, const absl::Status& ending) {
  if (!std::exchange(self.closing, true)) self.ending = ending;
}

// Begins whatever may begin now: a read, or the end.
void Advance(const std::shared_ptr<GemmStream>& self, Lock lock) {
  if (self->stream->backend().health.stopping()) {
    Close(*self, absl::UnavailableError("the daemon is shutting down; try another"));
  }
  if (self->closing) {
    if (self->pending > 0 || std::exchange(self->finished, true)) return;
    lock.unlock();
    Finish(self->stream, self->ending, "");
  } else if (self->pending < kMaxPendingRequests && self->unsent_bytes < kMaxUnsentBytes &&
             !std::exchange(self->reading, true)) {
    lock.unlock();
    ServeNext(self);
  }
}

// Whether there is a request to answer.
bool TookRequest(const std::shared_ptr<GemmStream>& self, bool came) {
  Lock lock(self->mutex);
  self->reading = false;
  if (!came) Close(*self, absl::OkStatus());
  const bool took = came && !self->finished;
  if (took) ++self->pending;
  Advance(self, std::move(lock));
  return took;
}

// Awaiting it gives up the thread until a request that has joined a queue is due.
class Pause final : Pollers::Event {
 public:
  explicit Pause(Pollers& pollers) : pollers_(pollers) {}

  std::function<void()> OnDue() const {
    return [&pollers = pollers_, suspension = suspension_] { pollers.Resume(*suspension); };
  }

  bool await_ready() const { return false; }
  void await_suspend(std::coroutine_handle<> coroutine) {
    coroutine_ = coroutine;
    pollers_.Suspend(suspension_, *this);
  }
  void await_resume() const {}

 private:
  void Complete(bool /*ok*/) override { coroutine_.resume(); }

  Pollers& pollers_;
  const std::shared_ptr<Pollers::Suspension> suspension_ = std::make_shared<Pollers::Suspension>();
  std::coroutine_handle<> coroutine_;
};

// A large y is moved out of `reply`, and follows the rest in a field of its own, which parsers
// merge.
Outgoing Serialize(const Stream& stream, v1::StreamGemmResponse& reply) {
  constexpr size_t kLeastMovedBytes = 16 << 10;
  if (reply.gemm().y().data().size() < kLeastMovedBytes) return stream.Serialize(reply);
  auto data = std::make_unique<std::string>();
  data->swap(*reply.mutable_gemm()->mutable_y()->mutable_data());
  constexpr int kPath[] = {v1::StreamGemmResponse::kGemmFieldNumber,
                           v1::GemmResponse::kYFieldNumber, v1::Tensor::kDataFieldNumber};
  const std::string_view bytes = *data;
  const grpc::Slice slice(
      const_cast<char*>(bytes.data()), bytes.size(),
      [](void* own) { delete static_cast<std::string*>(own); }, data.release());
  return stream.Count(wire::WithField(reply, kPath, slice));
}

// Ends `gemm`. Returns the reply if it is for this thread to write.
const Outgoing* AnswerGemm(GemmStream& self, std::optional<StreamedGemm>& gemm) {
  wire::StackArena arena;
  auto& reply = arena.Make<v1::StreamGemmResponse>();
  const absl::Status status = gemm->Answer(reply);
  gemm.reset();
  Outgoing outgoing = Serialize(*self.stream, reply);
  const Lock lock(self.mutex);
  if (absl::IsUnauthenticated(status)) Close(self, status);  // Its token was withdrawn.
  self.unsent_bytes += outgoing.bytes.Length();
  self.replies.push_back(std::move(outgoing));
  return self.replies.size() == 1 ? &self.replies.front() : nullptr;
}

// Returns the next reply to write, if there is one.
const Outgoing* Wrote(const std::shared_ptr<GemmStream>& self, bool sent) {
  Lock lock(self->mutex);
  if (!sent) Close(*self, absl::CancelledError());
  self->unsent_bytes -= self->replies.front().bytes.Length();
  self->replies.pop_front();
  --self->pending;
  const Outgoing* next = self->replies.empty() ? nullptr : &self->replies.front();
  Advance(self, std::move(lock));
  return next;
}

Task ServeNext(std::shared_ptr<GemmStream> self) {
  const bool came = co_await self->stream->Read(/*may_idle=*/true);
  absl::Cord bytes = self->stream->TakeMessage();
  if (!TookRequest(self, came)) co_return;
  Pollers& pollers = self->stream->pollers();
  std::optional<Pollers::Away> away(std::in_place, pollers, Pollers::Stay::kPassing);
  std::optional<StreamedGemm> gemm(std::in_place, self->stream->backend(), self->name,
                                   *self->stream, bytes);
  bytes.Clear();
  if (Pause pause(pollers); gemm->Join(pause.OnDue())) {
    away.reset();
    co_await pause;
    if (!gemm->is_done()) away.emplace(pollers, Pollers::Stay::kBrief);
  } else if (!gemm->is_done()) {
    away->Linger();
  }
  const Outgoing* reply = AnswerGemm(*self, gemm);
  away.reset();
  while (reply != nullptr) {
    const bool sent = co_await self->stream->Write(*reply);
    reply = Wrote(self, sent);
  }
}

}  // namespace

Task ServeGemmStream(std::shared_ptr<Stream> stream, std::string_view name) {
  if (const absl::Status status = AdmitStream(stream->backend(), *stream, stream->slot());
      !status.ok()) {
    Request request(stream->backend(), name, *stream);
    return Finish(stream, request.Finish(status), request.id());
  }
  const auto self = std::make_shared<GemmStream>(std::move(stream), name);
  self->stream->OnDrain([weak = std::weak_ptr(self)] {
    if (const std::shared_ptr<GemmStream> live = weak.lock()) Advance(live, Lock(live->mutex));
  });
  Advance(self, Lock(self->mutex));
  return {};
}

}  // namespace quantd::rpc
