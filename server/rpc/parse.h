// From the bytes of a request to its message, in bounded memory.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "google/protobuf/message.h"

namespace quantd::rpc {

// About how much more than their own size `bytes` take once they are parsed as a `type`, found
// without taking any memory. Two bytes can stand for a submessage of hundreds, so a request that
// would grow by more than 16 MiB is ResourceExhausted. Bytes that are no message are Internal, as
// gRPC has it.
absl::StatusOr<int64_t> ParseOverhead(const absl::Cord& bytes,
                                      const google::protobuf::Descriptor& type);

// Parses what has passed ParseOverhead.
absl::Status ParseMeasured(const absl::Cord& bytes, google::protobuf::Message& message);

// Both steps.
absl::Status Parse(const absl::Cord& bytes, google::protobuf::Message& message);

// The id of a StreamGemmRequest that was refused unparsed; 0 if it shows none.
uint64_t PeekStreamId(const absl::Cord& bytes);

}  // namespace quantd::rpc
