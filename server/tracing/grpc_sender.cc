#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <memory>

#include "formats/status.h"
#include "server/tracing/sender.h"
#include "wire/secret_file.h"

namespace quantd::tracing {
namespace {

constexpr char kExportMethod[] = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
// gRPC's own two minutes would lose the traces of that long after a collector's restart.
constexpr int kMaxReconnectMillis = 1000;

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(const Collector& to) {
  if (!to.uses_tls) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions pem;
  ABSL_ASSIGN_OR_RETURN(pem.pem_root_certs, ReadSecretFile("the authorities", to.certificate));
  ABSL_ASSIGN_OR_RETURN(pem.pem_cert_chain,
                        ReadSecretFile("the certificate", to.client_certificate));
  ABSL_ASSIGN_OR_RETURN(pem.pem_private_key, ReadSecretFile("the key", to.client_key));
  return grpc::SslCredentials(pem);
}

absl::StatusOr<std::string> Export(grpc::GenericStub& stub, const Collector& collector,
                                   const std::string& body) {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + collector.timeout);
  for (const auto& [key, value] : collector.headers) context.AddMetadata(key, value);
  grpc::Slice slice(body);
  grpc::ByteBuffer answer;
  grpc::Status status;
  const auto call = stub.PrepareUnaryCall(&context, kExportMethod, {&slice, 1}, &queue);
  call->StartCall();
  call->Finish(&answer, &status, &queue);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  queue.Shutdown();
  while (queue.Next(&tag, &ok)) {
  }
  if (!status.ok()) {
    const bool is_late = status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED;
    return absl::Status(is_late ? absl::StatusCode::kUnavailable
                                : static_cast<absl::StatusCode>(status.error_code()),
                        status.error_message());
  }
  if (!answer.DumpToSingleSlice(&slice).ok()) return "";
  return std::string(slice.begin(), slice.end());
}

}  // namespace

absl::StatusOr<Sender> MakeGrpcSender(const Collector& collector) {
  ABSL_ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(collector));
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kMaxReconnectMillis);
  // As over HTTP, where a proxy that the environment names is not used either.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto stub = std::make_shared<grpc::GenericStub>(
      grpc::CreateCustomChannel("dns:///" + collector.authority, credentials, arguments));
  return [stub, collector](const std::string& body) { return Export(*stub, collector, body); };
}

}  // namespace quantd::tracing
