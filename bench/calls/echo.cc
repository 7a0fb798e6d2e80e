#include "bench/calls/echo.h"

#include <grpcpp/grpcpp.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <thread>
#include <vector>

#include "quantd/v1/service.grpc.pb.h"
#include "wire/wire.h"

namespace quantd::bench {
namespace {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;

// As long as the daemon polls after a call.
constexpr std::chrono::milliseconds kBusyPoll(1);

enum Method { kUnary, kStream, kUpload, kMethodCount };

// What generated code would declare for raw methods, without the others.
class EchoService : public grpc::Service {
 public:
  explicit EchoService(int64_t n) {
    Add("/quantd.v1.QuantService/Gemm", RpcMethod::NORMAL_RPC);
    Add("/quantd.v1.QuantService/StreamGemm", RpcMethod::BIDI_STREAMING);
    Add("/quantd.v1.QuantService/WriteBuffer", RpcMethod::CLIENT_STREAMING);
    for (int method = 0; method < kMethodCount; ++method) MarkMethodRaw(method);

    v1::StreamGemmResponse reply;
    wire::WriteData(*Tensor::Zeros(DType::kFloat16, {1, n}), *reply.mutable_gemm()->mutable_y());
    const std::string texts[] = {reply.gemm().SerializeAsString(), reply.SerializeAsString(), ""};
    for (int method = 0; method < kMethodCount; ++method) {
      const grpc::Slice slice(texts[method]);
      replies[method] = ByteBuffer(&slice, 1);
    }
  }

  using Service::RequestAsyncBidiStreaming;
  using Service::RequestAsyncClientStreaming;
  using Service::RequestAsyncUnary;

  ByteBuffer replies[kMethodCount];

 private:
  void Add(const char* name, RpcMethod::RpcType type) {
    AddMethod(new grpc::internal::RpcServiceMethod(name, type, nullptr));
  }
};

// One call, from when it is asked for. It is its own tag, and deletes itself.
class Exchange {
 public:
  Exchange(EchoService& service, grpc::ServerCompletionQueue& queue, Method method)
      : service_(service), queue_(queue), method_(method) {
    if (method == kUnary) {
      service.RequestAsyncUnary(method, &context_, &request_, &unary_, &queue, &queue, this);
    } else if (method == kStream) {
      service.RequestAsyncBidiStreaming(method, &context_, &stream_, &queue, &queue, this);
    } else {
      service.RequestAsyncClientStreaming(method, &context_, &stream_, &queue, &queue, this);
    }
  }

  void Step(bool ok) {
    const ByteBuffer& reply = service_.replies[method_];
    const State was = std::exchange(state_, State::kFinishing);
    if (was == State::kFinishing) {
      delete this;
      return;
    }
    if (method_ == kUnary) {
      unary_.Finish(reply, grpc::Status::OK, this);
    } else if (!ok && method_ == kUpload) {
      stream_.WriteAndFinish(reply, {}, grpc::Status::OK, this);
    } else if (!ok) {
      stream_.Finish(grpc::Status::OK, this);
    } else if (was == State::kReading && method_ == kStream) {
      state_ = State::kWriting;
      stream_.Write(reply, this);
    } else {
      state_ = State::kReading;
      stream_.Read(&request_, this);
    }
    if (was == State::kWaiting) new Exchange(service_, queue_, method_);
  }

 private:
  enum class State { kWaiting, kReading, kWriting, kFinishing };

  EchoService& service_;
  grpc::ServerCompletionQueue& queue_;
  const Method method_;
  State state_ = State::kWaiting;
  grpc::ServerContext context_;
  ByteBuffer request_;
  grpc::ServerAsyncResponseWriter<ByteBuffer> unary_{&context_};
  grpc::ServerAsyncReaderWriter<ByteBuffer, ByteBuffer> stream_{&context_};
};

void Poll(EchoService& service, grpc::ServerCompletionQueue& queue) {
  for (const Method method : {kUnary, kStream, kUpload}) new Exchange(service, queue, method);
  for (auto last_event = std::chrono::steady_clock::now();;) {
    const bool spins = std::chrono::steady_clock::now() - last_event < kBusyPoll;
    void* tag = nullptr;
    bool ok = false;
    const gpr_timespec deadline = (spins ? gpr_inf_past : gpr_inf_future)(GPR_CLOCK_MONOTONIC);
    if (queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) continue;
    static_cast<Exchange*>(tag)->Step(ok);
    last_event = std::chrono::steady_clock::now();
  }
}

// Channels share a connection exactly if their arguments are the same.
std::shared_ptr<v1::QuantService::Stub> Connect(const std::string& address, int connection) {
  grpc::ChannelArguments arguments;
  arguments.SetInt("quantd.connection", connection);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return v1::QuantService::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
}

v1::GemmRequest RequestFor(const Tensor& x) {
  v1::GemmRequest request;
  wire::WriteData(x, *request.mutable_x());
  request.mutable_weight()->set_id(std::string(32, '0'));
  return request;
}

absl::Status Outcome(bool ok) {
  return ok ? absl::OkStatus() : absl::UnavailableError("a call to the echo server failed");
}

}  // namespace

void ServeEcho(int threads, int64_t n) {
  EchoService service(n);
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(&service);
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(threads);
  for (auto& queue : queues) queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) std::_Exit(1);
  for (auto& queue : queues) std::thread(Poll, std::ref(service), std::ref(*queue)).detach();
  std::cout << "echo ready: grpc=127.0.0.1:" << port << '\n' << std::flush;
  for (char ignored = 0; read(STDIN_FILENO, &ignored, 1) > 0;) {
  }
  std::_Exit(0);
}

EchoCall UnaryEcho(const std::string& address, const Tensor& x) {
  return
      [stub = Connect(address, 0), request = RequestFor(x), reply = v1::GemmResponse()]() mutable {
        grpc::ClientContext context;
        return Outcome(stub->Gemm(&context, request, &reply).ok());
      };
}

EchoCall StreamEcho(const std::string& address, const Tensor& x, int connection) {
  struct Stream {
    std::shared_ptr<v1::QuantService::Stub> stub;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientReaderWriter<v1::StreamGemmRequest, v1::StreamGemmResponse>> pipe;
    v1::StreamGemmRequest request;
    v1::StreamGemmResponse reply;
  };
  const auto stream = std::make_shared<Stream>();
  stream->stub = Connect(address, connection);
  stream->pipe = stream->stub->StreamGemm(&stream->context);
  *stream->request.mutable_gemm() = RequestFor(x);
  return [stream] {
    return Outcome(stream->pipe->Write(stream->request) && stream->pipe->Read(&stream->reply));
  };
}

EchoCall UploadEcho(const std::string& address, const Tensor& x, int connections) {
  std::vector<std::shared_ptr<v1::QuantService::Stub>> stubs(connections);
  for (int i = 0; i < connections; ++i) stubs[i] = Connect(address, i);
  return [stubs, x] {
    const std::string_view bytes(x.data<char>(), x.size_bytes());
    std::atomic<size_t> next = 0;
    std::atomic<bool> ok = true;
    const auto send = [&](v1::QuantService::Stub* stub) {
      grpc::ClientContext context;
      v1::WriteBufferResponse reply;
      const auto writer = stub->WriteBuffer(&context, &reply);
      v1::WriteBufferRequest chunk;
      for (size_t at = 0; (at = next.fetch_add(wire::kChunkBytes)) < bytes.size();) {
        chunk.set_data(bytes.substr(at, wire::kChunkBytes));
        writer->Write(chunk);
      }
      writer->WritesDone();
      if (!writer->Finish().ok()) ok = false;
    };
    std::vector<std::thread> threads;
    threads.reserve(stubs.size());
    for (const auto& stub : stubs) threads.emplace_back(send, stub.get());
    for (std::thread& thread : threads) thread.join();
    return Outcome(ok);
  };
}

}  // namespace quantd::bench
