#pragma once

#include <grpcpp/generic/generic_stub.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/connection.h"

namespace quantd::client {

// A streaming call whose messages are bytes. Each step blocks, and is false once the call has
// ended.
class RawCall {
 public:
  RawCall(const Connection& connection, int index, std::string_view method,
          std::unique_ptr<grpc::ClientContext> context)
      : connection_(connection),
        method_(absl::StrCat("/", v1::QuantService::service_full_name(), "/", method)),
        context_(std::move(context)),
        stream_(grpc::GenericStub(connection.channel(index))
                    .PrepareCall(context_.get(), method_, &queue_)) {
    stream_->StartCall(this);
    is_writable_ = Await();
  }

  bool Write(const grpc::ByteBuffer& message, bool is_last) {
    if (!is_writable_) return false;
    is_last ? stream_->WriteLast(message, {}, this) : stream_->Write(message, this);
    return is_writable_ = Await();
  }

  bool Read(grpc::ByteBuffer& message) {
    stream_->Read(&message, this);
    return Await();
  }

  // After the last Read.
  absl::Status Finish() {
    grpc::Status status;
    stream_->Finish(&status, this);
    Await();
    return connection_.ToStatus(status, *context_);
  }

 private:
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  const Connection& connection_;
  const std::string method_;
  grpc::CompletionQueue queue_;
  const std::unique_ptr<grpc::ClientContext> context_;
  const std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool is_writable_ = false;
};

}  // namespace quantd::client
