#include "client/cpp/operation.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <algorithm>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

// Buffers that cannot be deleted in this time are left to their lease.
constexpr std::chrono::seconds kCleanUpTimeout(5);

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  // gRPC would send even these through the proxy that http_proxy names.
  for (const std::string_view loopback : {"127.", "localhost:", "[::1]:"}) {
    if (address.starts_with(loopback)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

Connection::Connection(std::string address, Timeout timeout, std::unique_ptr<PrivateDaemon> daemon)
    : address_(std::move(address)),
      timeout_(timeout),
      daemon_(std::move(daemon)),
      stub_(v1::QuantService::NewStub(OpenChannel(address_))) {}

std::string RandomToken() {
  thread_local std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

Operation::Operation(const Connection& connection, std::string route, Timeout timeout)
    : connection_(connection), route_(std::move(route)) {
  if (timeout) deadline_ = std::chrono::system_clock::now() + *timeout;
}

Operation::~Operation() {
  deadline_ = std::chrono::system_clock::now() + kCleanUpTimeout;
  for (const std::string& id : std::exchange(buffer_ids_, {})) {
    v1::DeleteBufferRequest request;
    request.set_id(id);
    Call(&Stub::DeleteBuffer, request).IgnoreError();
  }
}

std::unique_ptr<grpc::ClientContext> Operation::NewContext() const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->AddMetadata("quantd-route", route_);
  if (deadline_) context->set_deadline(*deadline_);
  return context;
}

absl::Status Operation::ToStatus(const grpc::Status& status) const {
  if (status.error_code() != grpc::StatusCode::UNAVAILABLE) {
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
  return absl::UnavailableError(absl::StrCat("no quantd serves at ", Quoted(connection_.address()),
                                             "; start one there, or correct the address (",
                                             status.error_message(), ")"));
}

// All at once, so that those not yet read when a download fails are deleted too.
void Operation::AdoptBuffers(const google::protobuf::Message& message) {
  if (const auto* slice = google::protobuf::DynamicCastMessage<v1::BufferSlice>(&message)) {
    buffer_ids_.insert(slice->id());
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

absl::StatusOr<std::string> Operation::Upload(std::string_view bytes) {
  v1::CreateBufferRequest create;
  create.set_size_bytes(bytes.size());
  ABSL_ASSIGN_OR_RETURN(const auto* created, Call(&Stub::CreateBuffer, create));
  buffer_ids_.insert(created->id());

  const std::unique_ptr<grpc::ClientContext> context = NewContext();
  v1::WriteBufferResponse reply;
  const auto stream = connection_.stub().WriteBuffer(context.get(), &reply);
  v1::WriteBufferRequest chunk;
  chunk.set_id(created->id());
  for (size_t offset = 0; offset < bytes.size(); offset += wire::kChunkBytes) {
    chunk.set_offset(offset);
    chunk.set_data(bytes.substr(offset, wire::kChunkBytes));
    if (!stream->Write(chunk)) break;  // Finish says why.
  }
  stream->WritesDone();
  ABSL_RETURN_IF_ERROR(ToStatus(stream->Finish()));
  return created->id();
}

absl::StatusOr<Tensor> Operation::Receive(const v1::Tensor& message) {
  return wire::FromProto(message, reply_, std::bind_front(&Operation::Download, this));
}

absl::StatusOr<Quantized> Operation::Receive(const v1::Quantized& message) {
  return wire::FromProto(message, [&](const v1::Tensor& part) { return Receive(part); });
}

absl::StatusOr<Tensor> Operation::Download(const v1::BufferSlice& slice, DType dtype,
                                           const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, shape));
  const size_t size = tensor.bytes().size();
  if (size == 0) return tensor;
  v1::ReadBufferRequest request;
  request.set_id(slice.id());
  request.set_offset(slice.offset());
  request.set_size_bytes(size);

  const std::unique_ptr<grpc::ClientContext> context = NewContext();
  const auto stream = connection_.stub().ReadBuffer(context.get(), request);
  size_t received = 0;
  bool in_order = true;
  for (v1::ReadBufferResponse chunk; stream->Read(&chunk);) {
    in_order &= chunk.offset() == slice.offset() + received;
    in_order &= chunk.data().size() <= size - received;
    if (!in_order) continue;
    std::ranges::copy(chunk.data(), tensor.mutable_data<char>() + received);
    received += chunk.data().size();
  }
  ABSL_RETURN_IF_ERROR(ToStatus(stream->Finish()));
  if (in_order && received == size) return tensor;
  return absl::DataLossError(absl::StrCat("id names ", size, " bytes, but ReadBuffer sent others"));
}

}  // namespace quantd::client
