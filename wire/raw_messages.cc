#include "wire/raw_messages.h"

#include <array>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "google/protobuf/io/zero_copy_stream_impl_lite.h"

namespace quantd::wire {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;
using google::protobuf::io::CordInputStream;

bool SkipValue(CodedInputStream& input, uint32_t tag) {
  uint64_t number = 0;
  int size = 0;
  switch (tag & 7) {
    case kVarint:
      return input.ReadVarint64(&number);
    case kFixed64:
      return input.Skip(8);
    case kFixed32:
      return input.Skip(4);
    case kDelimited:
      return input.ReadVarintSizeAsInt(&size) && input.Skip(size);
    default:
      return false;
  }
}

absl::Cord TakeCord(grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  absl::Cord bytes;
  if (!buffer.Dump(&slices).ok()) return bytes;
  buffer.Clear();
  for (grpc::Slice& slice : slices) {
    const std::string_view piece(reinterpret_cast<const char*>(slice.begin()), slice.size());
    // A short slice holds its bytes in itself, and they would move with it.
    piece.size() <= sizeof(slice)
        ? bytes.Append(piece)
        : bytes.Append(absl::MakeCordFromExternal(piece, [kept = std::move(slice)] {}));
  }
  return bytes;
}

absl::Cord TakeField(absl::Cord& bytes, int number) {
  const uint32_t wanted = static_cast<uint32_t>(number) << 3 | kDelimited;
  int tag_start = 0;  // Of its last occurrence, which is the one that counts.
  int start = 0;
  int size = 0;
  {
    CordInputStream stream(&bytes);
    CodedInputStream input(&stream);
    for (int at = 0; std::cmp_less(at, bytes.size()); at = input.CurrentPosition()) {
      const uint32_t tag = input.ReadTag();
      if (tag != wanted) {
        if (tag == 0 || !SkipValue(input, tag)) return {};
        continue;
      }
      if (!input.ReadVarintSizeAsInt(&size)) return {};
      tag_start = at;
      start = input.CurrentPosition();
      if (!input.Skip(size)) return {};
    }
  }
  absl::Cord value = bytes.Subcord(start, size);
  absl::Cord rest = bytes.Subcord(0, tag_start);
  rest.Append(bytes.Subcord(start + size, bytes.size()));
  bytes = std::move(rest);
  return value;
}

grpc::ByteBuffer WithField(const google::protobuf::MessageLite& head, int number,
                           const grpc::Slice& value) {
  return WithField(head, std::span(&number, 1), value);
}

grpc::ByteBuffer WithField(const google::protobuf::MessageLite& head, std::span<const int> path,
                           const grpc::Slice& value) {
  std::string starts;
  for (const int number : std::views::reverse(path)) {
    std::array<uint8_t, 16> start{};
    uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3 | kDelimited, start.data());
    end = CodedOutputStream::WriteVarint64ToArray(starts.size() + value.size(), end);
    starts.insert(starts.begin(), start.data(), end);
  }
  const std::array slices = {grpc::Slice(head.SerializeAsString() + starts), value};
  return {slices.data(), slices.size()};
}

void CopyCord(const absl::Cord& from, void* to) {
  auto* next = static_cast<char*>(to);
  for (const std::string_view piece : from.Chunks()) next += piece.copy(next, piece.size());
}

}  // namespace quantd::wire
