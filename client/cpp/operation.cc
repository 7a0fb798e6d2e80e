#include "client/cpp/operation.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <future>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/cpp/raw_call.h"
#include "wire/metadata.h"
#include "wire/raw_messages.h"
#include "wire/wire.h"

namespace quantd::client {
namespace {

using Seconds = std::chrono::duration<double>;

// Buffers that cannot be deleted in this time are left to their lease.
constexpr std::chrono::seconds kCleanUpTimeout(5);
constexpr Seconds kFirstPause = std::chrono::milliseconds(25);
constexpr Seconds kLongestPause = std::chrono::seconds(1);
// Less than this is not worth a thread and a connection.
constexpr size_t kMinBytesPerConnection = 8 << 20;

std::mt19937_64& Random() {
  thread_local std::mt19937_64 random(std::random_device{}());
  return random;
}

// Shortened at random, so that the clients of a failed daemon do not come back all at once.
Seconds PauseBefore(int retry) {
  const Seconds longest = std::min(kFirstPause * std::ldexp(1.0, retry), kLongestPause);
  return longest * std::uniform_real_distribution(0.75, 1.0)(Random());
}

// Gives gRPC the caller's bytes without a copy. Its end waits until gRPC has let go of them all.
class Lender {
 public:
  Lender() {
    auto ended = std::make_shared<std::promise<void>>();
    all_returned_ = ended->get_future();
    token_ = Token(nullptr, [ended](void* /*none*/) { ended->set_value(); });
  }
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  ~Lender() {
    token_.reset();
    all_returned_.wait();
  }

  grpc::Slice Lend(std::string_view bytes) const {
    return {const_cast<char*>(bytes.data()), bytes.size(),
            [](void* own) { delete static_cast<Token*>(own); }, new Token(token_)};
  }

 private:
  using Token = std::shared_ptr<void>;

  std::future<void> all_returned_;
  Token token_;
};

bool Overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

bool HasForm(const Tensor& tensor, DType dtype, const Shape& shape) {
  return tensor.dtype() == dtype && tensor.shape() == shape;
}

}  // namespace

std::string RandomToken() {
  thread_local std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

absl::Status Retry(const Connection& connection, const std::string& route,
                   Clock::time_point deadline, absl::FunctionRef<absl::Status(Operation&)> body) {
  // Two processes on one stream or ring would take each other's replies.
  if (connection.IsInherited()) {
    return absl::FailedPreconditionError("the client was made before a fork; connect in the child");
  }
  const auto attempt = [&](const std::string& own_route, bool is_repeat) {
    {
      Operation operation(connection, own_route, deadline, is_repeat);
      absl::Status status = body(operation);
      if (!operation.MadeRoomAfter(status)) return status;
    }
    Operation operation(connection, own_route, deadline, /*is_repeat=*/true);
    return body(operation);
  };
  for (int retry = 0;; ++retry) {
    // A new route avoids a daemon that is stopping, which a proxy may still consider healthy.
    absl::Status status = retry == 0 ? attempt(route, false) : attempt(RandomToken(), true);
    if (!absl::IsUnavailable(status) && !absl::IsAborted(status)) return status;
    const Seconds pause = PauseBefore(retry);
    if (retry == connection.options().retries || pause >= deadline - Clock::now()) return status;
    std::this_thread::sleep_for(pause);
  }
}

Operation::Operation(const Connection& connection, std::string route, Clock::time_point deadline,
                     bool is_repeat)
    : connection_(connection),
      route_(std::move(route)),
      deadline_(deadline),
      is_repeat_(is_repeat) {}

Operation::~Operation() {
  input_ids_.merge(result_ids_);
  Delete(input_ids_);
}

void Operation::Delete(std::set<std::string>& buffer_ids) {
  const Clock::time_point deadline = Clock::now() + kCleanUpTimeout;
  for (const std::string& id : buffer_ids) {
    v1::DeleteBufferRequest request;
    request.set_id(id);
    v1::DeleteBufferResponse reply;
    stub().DeleteBuffer(connection_.NewContext(route_, deadline).get(), request, &reply);
  }
  buffer_ids.clear();
}

void Operation::DropInputs() {
  if (loan_) loan_->DropInputs();
  Delete(input_ids_);
  filled_.clear();
  spare_.clear();
  request_bytes_ = 0;
}

void Operation::Recycle() {
  if (loan_) loan_->DropInputs();
  Delete(result_ids_);
  spare_.merge(filled_);
  request_bytes_ = 0;
}

absl::Status Operation::RenewResults() {
  for (const std::string& id : result_ids_) {
    v1::BufferSlice slice;
    slice.set_id(id);
    ABSL_RETURN_IF_ERROR(Download(slice, DType::kUInt8, {1}).status());
  }
  return absl::OkStatus();
}

Loan* Operation::loan() {
  if (!loan_ && !is_repeat_) {
    if (std::shared_ptr<SegmentPool> pool = connection_.segments().Pool()) {
      loan_.emplace(connection_, std::move(pool));
    }
  }
  return loan_ ? &*loan_ : nullptr;
}

std::string Operation::Offer() { return loan() != nullptr ? loan()->Offer(direct_out()) : ""; }

void Operation::AddOffer(grpc::ClientContext& context, const std::string& offer) {
  if (!offer.empty()) context.AddMetadata(wire::kSegmentsKey, offer);
}

absl::Status Operation::Settle(absl::Status status) {
  if (loan_) loan_->Settle(status);
  return status;
}

// Segments count as buffers.
bool Operation::MadeRoomAfter(const absl::Status& status) {
  return loan_ && absl::IsResourceExhausted(status) &&
         absl::StrContains(status.message(), "max-buffer-bytes") && loan_->FreeAllRoom();
}

RunInfo Operation::Describe(const v1::RunInfo& run) const {
  return {.device = run.device(),
          .kernel = run.kernel(),
          .queue_seconds = run.queue_seconds(),
          .copy_in_seconds = run.copy_in_seconds(),
          .kernel_seconds = run.kernel_seconds(),
          .copy_out_seconds = run.copy_out_seconds(),
          .total_seconds = run.total_seconds(),
          .load_seconds = run.load_seconds(),
          .batch_calls = run.batch_calls(),
          .request_id = run.request_id(),
          .weight_ids = {run.weight_ids().begin(), run.weight_ids().end()},
          .wire_seconds = Seconds(call_time_).count() - run.total_seconds(),
          .client_seconds = Seconds(Clock::now() - start_ - call_time_).count()};
}

absl::Status Operation::CallUnaryGemm(const v1::StreamGemmRequest& request,
                                      v1::GemmResponse& reply) const {
  grpc::CompletionQueue queue;
  const std::unique_ptr<grpc::ClientContext> context = NewContext();
  AddOffer(*context, request.segments());
  grpc::Status status;
  const auto await = [&](const auto& call, auto& message) {
    call->Finish(&message, &status, &status);
    connection_.Await(queue, Clock::time_point::max());  // The context has the deadline.
  };
  if (request.has_moe()) {
    v1::MoeResponse moe;
    await(stub().AsyncMoe(context.get(), request.moe(), &queue), moe);
    reply.mutable_y()->Swap(moe.mutable_y());
    reply.mutable_run()->Swap(moe.mutable_run());
  } else {
    await(stub().AsyncGemm(context.get(), request.gemm(), &queue), reply);
  }
  return connection_.ToStatus(status, *context);
}

absl::StatusOr<const v1::GemmResponse*> Operation::CallGemm(v1::StreamGemmRequest& request) {
  const Timer timer(*this);
  const ClientOptions& options = connection_.options();
  const bool takes_stream = (options.stream || !options.local_socket.empty()) && !is_repeat_ &&
                            input_ids_.empty() && !request.gemm().has_quantized();
  if (deadline_ != Clock::time_point::max()) {
    request.set_timeout_seconds(std::max(Seconds(deadline_ - timer.start).count(), 1e-9));
  }
  request.set_segments(Offer());
  const auto reply = std::make_shared<v1::StreamGemmResponse>();
  absl::Status status;
  using Outcome = StreamPool::Outcome;
  const Outcome outcome = takes_stream
                              ? connection_.streams().Exchange(route_, request, *reply, deadline_)
                              : Outcome::kNoStream;
  if (outcome == Outcome::kBroke && loan_) {
    loan_->Spoil();
    request.set_segments(Offer());
  }
  if (outcome != Outcome::kServed) {
    reply->Clear();
    status = CallUnaryGemm(request, *reply->mutable_gemm());
  }
  if (status.ok() && reply->has_failure()) {
    status = {static_cast<absl::StatusCode>(reply->failure().code()), reply->failure().message()};
  }
  ABSL_RETURN_IF_ERROR(Settle(std::move(status)));
  const v1::GemmResponse& gemm = reply->gemm();
  for (const v1::Tensor* result : {&gemm.y(), &gemm.indices()}) {
    if (result->has_buffer()) Adopt(result->buffer());
  }
  reply_ = reply;
  return &gemm;
}

void Operation::Adopt(const v1::BufferSlice& slice) {
  const std::optional<wire::SegmentId> id = wire::SegmentId::Parse(slice.id());
  if (id && loan_) {
    loan_->Adopt(*id);
  } else {
    result_ids_.insert(slice.id());
  }
}

// All at once, so that those not yet read when a download fails are deleted too.
void Operation::AdoptBuffers(const google::protobuf::Message& message) {
  if (const auto* slice = google::protobuf::DynamicCastMessage<v1::BufferSlice>(&message)) {
    Adopt(*slice);
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      AdoptBuffers(reflection.GetMessage(message, field));
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      AdoptBuffers(reflection.GetRepeatedMessage(message, field, i));
    }
  }
}

absl::Status Operation::Send(const Tensor& tensor, v1::Tensor& message) {
  if (out_ && Overlap(tensor.bytes(), out_->bytes())) out_is_input_ = true;
  if (tensor.size_bytes() >= wire::kLeastSegmentTensorBytes && loan() != nullptr &&
      loan()->Send(tensor, message)) {
    return absl::OkStatus();
  }
  if (request_bytes_ + tensor.size_bytes() <= wire::kMaxInlineBytes) {
    request_bytes_ += tensor.size_bytes();
    wire::WriteData(tensor, message);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const std::string id, Upload({tensor.data<char>(), tensor.bytes().size()}));
  wire::WriteSlice(tensor, id, message);
  return absl::OkStatus();
}

absl::Status Operation::Send(const Quantized& matrix, v1::Quantized& message) {
  return wire::ToProto(
      matrix, [&](const Tensor& tensor, v1::Tensor& part) { return Send(tensor, part); }, message);
}

absl::StatusOr<Tensor> Operation::Receive(const v1::Tensor& message) {
  return wire::FromProto(message, reply_, std::bind_front(&Operation::Download, this));
}

absl::StatusOr<Quantized> Operation::Receive(const v1::Quantized& message) {
  return wire::FromProto(message, [&](const v1::Tensor& part) { return Receive(part); });
}

absl::StatusOr<TensorReply> Operation::ReceiveResult(const v1::Tensor& message,
                                                     const v1::RunInfo& run) {
  ABSL_ASSIGN_OR_RETURN(Tensor result, Receive(message));
  if (!out_) return TensorReply{std::move(result), Describe(run)};
  if (!HasForm(*out_, result.dtype(), result.shape())) {
    return InvalidArgument("out is ", out_->Describe(), "; use ", result.Describe(),
                           ", as the result is");
  }
  if (result.data() != out_->data()) CopyBytes(out_->mutable_data<std::byte>(), result.bytes());
  return TensorReply{*out_, Describe(run)};
}

absl::Status Operation::MoveInParallel(size_t size, Mover move) {
  const Timer timer(*this);
  const size_t most = is_repeat_ || connection_index_ ? 1 : connection_.options().connections;
  const size_t parts = std::clamp<size_t>(size / kMinBytesPerConnection, 1, most);
  const auto edge = [&](size_t part) {
    return part == parts ? size : size / parts * part / wire::kChunkBytes * wire::kChunkBytes;
  };
  std::vector<std::future<absl::Status>> others;
  for (size_t part = 1; part < parts; ++part) {
    others.push_back(
        std::async([&, part] { return move(static_cast<int>(part), edge(part), edge(part + 1)); }));
  }
  absl::Status status = move(connection_index_.value_or(0), 0, edge(1));
  for (std::future<absl::Status>& other : others) status.Update(other.get());
  return status;
}

absl::StatusOr<std::string> Operation::TakeBuffer(size_t size) {
  if (const auto spare = spare_.lower_bound(size); spare != spare_.end()) {
    return filled_.insert(spare_.extract(spare))->second;
  }
  v1::CreateBufferRequest create;
  create.set_size_bytes(size);
  ABSL_ASSIGN_OR_RETURN(const auto* created, Call(&Stub::CreateBuffer, create));
  input_ids_.insert(created->id());
  return filled_.emplace(size, created->id())->second;
}

absl::StatusOr<std::string> Operation::Upload(std::string_view bytes) {
  ABSL_ASSIGN_OR_RETURN(std::string id, TakeBuffer(bytes.size()));
  const auto turn =
      uploading_ != nullptr ? std::unique_lock(*uploading_) : std::unique_lock<std::mutex>();
  ABSL_RETURN_IF_ERROR(MoveInParallel(bytes.size(), [&](int index, size_t begin, size_t end) {
    const Lender lender;
    RawCall call(connection_, index, "WriteBuffer", NewContext());
    v1::WriteBufferRequest head;
    head.set_id(id);
    for (size_t offset = begin; offset < end; offset += wire::kChunkBytes) {
      const size_t size = std::min(wire::kChunkBytes, end - offset);
      head.set_offset(offset);
      // A stalled connection keeps its data past any deadline, so with one it gets a copy.
      const grpc::Slice data = deadline_ == Clock::time_point::max()
                                   ? lender.Lend(bytes.substr(offset, size))
                                   : grpc::Slice(&bytes[offset], size);
      const grpc::ByteBuffer chunk =
          wire::WithField(head, v1::WriteBufferRequest::kDataFieldNumber, data);
      if (!call.Write(chunk, /*is_last=*/offset + size == end)) break;  // Finish says why.
    }
    for (grpc::ByteBuffer reply; call.Read(reply);) {
    }
    return call.Finish();
  }));
  return id;
}

absl::StatusOr<Tensor> Operation::Download(const v1::BufferSlice& slice, DType dtype,
                                           const Shape& shape) {
  if (const std::optional<wire::SegmentId> id = wire::SegmentId::Parse(slice.id()); id && loan_) {
    return loan_->Receive(*id, slice.offset(), dtype, shape);
  }
  const Tensor* out = direct_out();
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, out != nullptr && HasForm(*out, dtype, shape)
                                           ? *out
                                           : Tensor::Zeros(dtype, shape));
  if (tensor.size() == 0) return tensor;
  const auto read = [&](int index, size_t next, size_t end) {
    v1::ReadBufferRequest request;
    request.set_id(slice.id());
    request.set_offset(slice.offset() + next);
    request.set_size_bytes(end - next);
    RawCall call(connection_, index, "ReadBuffer", NewContext());
    const grpc::Slice serialized(request.SerializeAsString());
    call.Write({&serialized, 1}, /*is_last=*/true);
    bool in_order = true;
    for (grpc::ByteBuffer chunk; call.Read(chunk);) {
      absl::Cord rest = wire::TakeCord(chunk);
      const absl::Cord data = wire::TakeField(rest, v1::ReadBufferResponse::kDataFieldNumber);
      v1::ReadBufferResponse head;
      in_order &= head.ParseFromString(rest) && head.offset() == slice.offset() + next &&
                  data.size() <= end - next;
      if (!in_order) continue;
      wire::CopyCord(data, tensor.mutable_data<char>() + next);
      next += data.size();
    }
    absl::Status status = call.Finish();
    if (!status.ok() || (in_order && next == end)) return status;
    return absl::DataLossError("id names other bytes than ReadBuffer sent");
  };
  ABSL_RETURN_IF_ERROR(MoveInParallel(tensor.bytes().size(), read));
  return tensor;
}

}  // namespace quantd::client
