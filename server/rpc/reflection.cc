// The standard reflection service, which describes the API to tools such as grpcurl.

#include <algorithm>
#include <set>
#include <vector>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "rpc/reflection.pb.h"
#include "server/rpc/methods.h"

namespace quantd::rpc {
namespace {

using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;
using Question = grpc::reflection::v1::ServerReflectionRequest;
using Answer = grpc::reflection::v1::ServerReflectionResponse;

constexpr size_t kMaxQuestionBytes = 4096;

void NotFound(Answer& answer) {
  answer.mutable_error_response()->set_error_code(grpc::NOT_FOUND);
  answer.mutable_error_response()->set_error_message("the API has no such file or symbol");
}

// `file` first, and then all that it imports.
void Describe(const FileDescriptor* file, Answer& answer) {
  if (file == nullptr) return NotFound(answer);
  std::vector<const FileDescriptor*> files = {file};
  for (size_t i = 0; i < files.size(); ++i) {
    google::protobuf::FileDescriptorProto message;
    files[i]->CopyTo(&message);
    files[i]->CopyJsonNameTo(&message);
    answer.mutable_file_descriptor_response()->add_file_descriptor_proto(
        message.SerializeAsString());
    for (int j = 0; j < files[i]->dependency_count(); ++j) {
      const FileDescriptor* imported = files[i]->dependency(j);
      if (std::ranges::count(files, imported) == 0) files.push_back(imported);
    }
  }
}

void ListServices(const DescriptorPool& pool, Answer& answer) {
  std::set<std::string_view> listed;
  for (const Method& method : Methods()) {
    if (pool.FindServiceByName(method.service) != nullptr && listed.insert(method.service).second) {
      answer.mutable_list_services_response()->add_service()->set_name(method.service);
    }
  }
}

Answer Reflect(const Question& question) {
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  Answer answer;
  answer.set_valid_host(question.host());
  *answer.mutable_original_request() = question;
  if (question.has_file_by_filename()) {
    Describe(pool.FindFileByName(question.file_by_filename()), answer);
  } else if (question.has_file_containing_symbol()) {
    Describe(pool.FindFileContainingSymbol(question.file_containing_symbol()), answer);
  } else if (question.has_list_services()) {
    ListServices(pool, answer);
  } else if (pool.FindMessageTypeByName(question.all_extension_numbers_of_type()) != nullptr) {
    // The API has no extensions.
    answer.mutable_all_extension_numbers_response()->set_base_type_name(
        question.all_extension_numbers_of_type());
  } else {
    NotFound(answer);
  }
  return answer;
}

absl::Status ParseQuestion(Stream& stream, Question& question) {
  const absl::Cord bytes = stream.TakeMessage();
  if (absl::Status status = Authenticate(stream.backend(), stream); !status.ok()) return status;
  if (bytes.size() <= kMaxQuestionBytes && question.ParseFromString(bytes)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the request is no ServerReflectionRequest of at most ", kMaxQuestionBytes,
                   " bytes; ask for one file or symbol"));
}

}  // namespace

Task ServeReflection(std::shared_ptr<Stream> stream, std::string_view /*name*/) {
  absl::Status status = AdmitStream(stream->backend(), *stream, stream->slot());
  while (status.ok()) {
    // Tools keep the stream open while they make their call.
    const bool came = co_await stream->Read(/*may_idle=*/true);
    if (!came) break;
    Question question;
    status = ParseQuestion(*stream, question);
    if (!status.ok()) break;
    const Outgoing outgoing = stream->Serialize(Reflect(question));
    const bool sent = co_await stream->Write(outgoing);
    if (!sent) break;
  }
  co_await stream->Finish(status);
}

}  // namespace quantd::rpc
