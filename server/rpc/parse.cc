#include "server/rpc/parse.h"

#include <optional>
#include <string_view>
#include <tuple>

#include "formats/byte_text.h"
#include "formats/status.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "wire/raw_messages.h"

namespace quantd::rpc {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CordInputStream;
using wire::SkipValue;
using enum wire::WireType;

constexpr int64_t kMaxOverheadBytes = 16 << 20;
// More than the largest message object, or than a string or an unknown field, takes on the heap.
constexpr int64_t kMessageBytes = 256;
constexpr int64_t kFieldBytes = 64;
// One byte of a packed list may be an int64, in an array that grows by doubling.
constexpr int64_t kPackedGrowth = 16;

// Adds to `overhead` until it passes the limit. False if the input is malformed. No message of the
// API contains itself, which bounds the recursion.
bool Walk(CodedInputStream& input, const Descriptor& type, int64_t& overhead) {
  while (input.BytesUntilLimit() > 0 && overhead <= kMaxOverheadBytes) {
    const uint32_t tag = input.ReadTag();
    if (tag == 0) return false;
    const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    const bool delimited = field != nullptr && (tag & 7) == kDelimited;
    if (delimited && field->message_type() != nullptr) {
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size) || size > input.BytesUntilLimit()) return false;
      overhead += kMessageBytes;
      const CodedInputStream::Limit outer = input.PushLimit(size);
      if (!Walk(input, *field->message_type(), overhead)) return false;
      input.PopLimit(outer);
      continue;
    }
    const int start = input.CurrentPosition();
    if (!SkipValue(input, tag)) return false;
    const bool floats = field != nullptr && field->is_repeated() &&
                        field->type() == FieldDescriptor::TYPE_FLOAT &&
                        (delimited || (tag & 7) == kFixed32);
    if (floats) continue;
    overhead += kFieldBytes;
    if (delimited && field->is_packable()) {
      overhead += kPackedGrowth * (input.CurrentPosition() - start);
    }
  }
  return true;
}

absl::Status Malformed(const Descriptor& type) {
  return absl::InternalError(absl::StrCat("the request is no valid ", type.name(),
                                          "; encode it from the proto, with text in UTF-8"));
}

}  // namespace

absl::StatusOr<int64_t> ParseOverhead(const absl::Cord& bytes, const Descriptor& type) {
  CordInputStream stream(&bytes);
  CodedInputStream input(&stream);
  std::ignore = input.PushLimit(static_cast<int>(bytes.size()));
  int64_t overhead = 0;
  if (!Walk(input, type, overhead)) return Malformed(type);
  if (overhead <= kMaxOverheadBytes) return overhead;
  return absl::ResourceExhaustedError(
      absl::StrCat("the request has so many fields that they would take more than ",
                   ByteText(kMaxOverheadBytes), " beside its tensors; split it"));
}

absl::Status ParseMeasured(const absl::Cord& bytes, google::protobuf::Message& message) {
  const std::optional<std::string_view> flat = bytes.TryFlat();
  const bool parsed = flat ? message.ParseFromString(*flat) : message.ParseFromString(bytes);
  return parsed ? absl::OkStatus() : Malformed(*message.GetDescriptor());
}

absl::Status Parse(const absl::Cord& bytes, google::protobuf::Message& message) {
  ABSL_RETURN_IF_ERROR(ParseOverhead(bytes, *message.GetDescriptor()).status());
  return ParseMeasured(bytes, message);
}

uint64_t PeekStreamId(const absl::Cord& bytes) {
  constexpr uint32_t kIdTag = 1 << 3 | kVarint;
  CordInputStream stream(&bytes);
  CodedInputStream input(&stream);
  uint64_t id = 0;
  uint32_t tag = input.ReadTag();
  while (tag != 0 && tag != kIdTag && SkipValue(input, tag)) tag = input.ReadTag();
  return tag == kIdTag && input.ReadVarint64(&id) ? id : 0;
}

}  // namespace quantd::rpc
