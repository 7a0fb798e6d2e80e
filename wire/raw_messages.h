// Messages as bytes, for the chunks of buffers, whose data protobuf would copy once more.

#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <span>

#include "absl/strings/cord.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/message_lite.h"

namespace quantd::wire {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// Steps over the value of `tag`. The API has no groups, so they count as malformed.
bool SkipValue(google::protobuf::io::CodedInputStream& input, uint32_t tag);

// Leaves `buffer` empty.
absl::Cord TakeCord(grpc::ByteBuffer& buffer);

// Takes the bytes field `number` out of a message and returns its value. A message that is
// malformed is left as it is, for the parser to refuse.
absl::Cord TakeField(absl::Cord& bytes, int number);

// `head` with `value` as its bytes field `number`.
grpc::ByteBuffer WithField(const google::protobuf::MessageLite& head, int number,
                           const grpc::Slice& value);

// The same for a field within singular ones: `path` has their numbers, the outermost first.
grpc::ByteBuffer WithField(const google::protobuf::MessageLite& head, std::span<const int> path,
                           const grpc::Slice& value);

// `to` has room for all of `from`.
void CopyCord(const absl::Cord& from, void* to);

}  // namespace quantd::wire
