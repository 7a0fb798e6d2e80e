#include "server/rpc/json.h"

#include <utf8_validity.h>

#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "formats/status.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/util/type_resolver_util.h"
#include "google/protobuf/wrappers.pb.h"
#include "server/rpc/json_elements.h"

namespace quantd::rpc {
namespace {

constexpr char kTypePrefix[] = "type.googleapis.com";

google::protobuf::util::TypeResolver* Resolver() {
  static const std::unique_ptr<google::protobuf::util::TypeResolver> kResolver(
      google::protobuf::util::NewTypeResolverForDescriptorPool(
          kTypePrefix, google::protobuf::DescriptorPool::generated_pool()));
  return kResolver.get();
}

std::string UrlOf(const google::protobuf::Descriptor& type) {
  return absl::StrCat(kTypePrefix, "/", type.full_name());
}

// Nothing if the request has no large tensor, or has a fault. Protobuf then gets the caller's own
// text, so that an error speaks of that.
std::optional<absl::Cord> ConvertLarge(std::string_view json,
                                       const google::protobuf::Descriptor& type) {
  RequestElements elements(json);
  std::string bytes;
  if (elements.rest().empty() ||
      !google::protobuf::json::JsonToBinaryString(Resolver(), UrlOf(type), elements.rest(), &bytes)
           .ok()) {
    return std::nullopt;
  }
  return elements.Restore(bytes, type);
}

}  // namespace

absl::StatusOr<absl::Cord> JsonToBytes(std::string_view json,
                                       const google::protobuf::Descriptor& type) {
  if (json.starts_with("\xFF\xFE") || json.starts_with("\xFE\xFF")) {
    return InvalidArgument("the body is in UTF-16; save it as UTF-8");
  }
  json = absl::StripAsciiWhitespace(absl::StripPrefix(json, "\uFEFF"));
  std::string bytes;
  if (json.empty()) return absl::Cord();
  if (std::optional<absl::Cord> large = ConvertLarge(json, type)) return *std::move(large);
  const absl::Status status =
      google::protobuf::json::JsonToBinaryString(Resolver(), UrlOf(type), json, &bytes);
  if (status.ok()) return absl::Cord(std::move(bytes));
  // Protobuf scatters spaces through its messages, so that nobody depends on them.
  std::string reason(status.message());
  absl::RemoveExtraAsciiWhitespace(&reason);
  return InvalidArgument("the body is no ", type.name(), ": ", reason,
                         "; service.proto lists the fields");
}

absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const std::string bytes = message.SerializeAsString();
  const ReplyElements elements(bytes, type);
  std::string json;
  const absl::Status status =
      google::protobuf::json::BinaryToJsonString(Resolver(), UrlOf(type), elements.rest(), &json);
  if (!status.ok()) {
    return absl::InternalError(absl::StrCat("the reply has no JSON form: ", status.message()));
  }
  return elements.Restore(json) + '\n';
}

std::string FailureToJson(const absl::Status& status) {
  google::protobuf::StringValue message;  // Its JSON is that of a string.
  message.set_value(
      status.message().substr(0, utf8_range::SpanStructurallyValid(status.message())));
  return absl::StrCat(R"({"code":)", status.raw_code(), R"(,"message":)",
                      absl::StripTrailingAsciiWhitespace(ToJson(message).value_or(R"("")")),
                      R"(,"details":[]})", "\n");
}

int HttpStatusOf(absl::StatusCode code) {
  switch (code) {
    using enum absl::StatusCode;
    case kOk:
      return 200;
    case kInvalidArgument:
    case kFailedPrecondition:
    case kOutOfRange:
      return 400;
    case kUnauthenticated:
      return 401;
    case kPermissionDenied:
      return 403;
    case kNotFound:
      return 404;
    case kAlreadyExists:
    case kAborted:
      return 409;
    case kResourceExhausted:
      return 429;
    case kCancelled:
      return 499;
    case kUnimplemented:
      return 501;
    case kUnavailable:
      return 503;
    case kDeadlineExceeded:
      return 504;
    default:
      return 500;
  }
}

}  // namespace quantd::rpc
