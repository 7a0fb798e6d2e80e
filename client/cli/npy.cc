#include "client/cli/npy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/safetensors/file.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr uint32_t kMostNpyHeaderBytes = 1 << 16;

struct NpyHeader {
  int64_t data_offset = 0;
  int item_bytes = 0;
  bool is_big_endian = false;
  bool is_column_major = false;
  Shape shape;

  DType dtype() const { return item_bytes == 2 ? DType::kFloat16 : DType::kFloat32; }
};

// The header is a Python dictionary. This gives the text from a key's value on.
std::string_view AfterKey(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return colon == std::string_view::npos ? ""
                                         : absl::StripAsciiWhitespace(header.substr(colon + 1));
}

absl::Status ParseNpyHeader(std::string_view text, NpyHeader& header) {
  std::string_view type = AfterKey(text, "descr");
  type = absl::StripPrefix(type.substr(0, type.find('\'', 1)), "'");
  constexpr std::array<std::string_view, 6> kTypes = {"<f2", "<f4", "<f8", ">f2", ">f4", ">f8"};
  if (std::ranges::count(kTypes, type) == 0) {
    return InvalidArgument("its dtype is ", Quoted(type),
                           "; save float16, float32 or float64, as with .astype(\"float32\")");
  }
  header.is_big_endian = type[0] == '>';
  header.item_bytes = type[2] - '0';
  header.is_column_major = AfterKey(text, "fortran_order").starts_with("True");
  std::string_view shape = AfterKey(text, "shape");
  if (!absl::ConsumePrefix(&shape, "(")) return absl::DataLossError("its header has no shape");
  shape = shape.substr(0, shape.find(')'));
  for (const std::string_view extent : absl::StrSplit(shape, ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(extent, &header.shape.emplace_back())) {
      return absl::DataLossError(absl::StrCat("its shape is ", Quoted(shape)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<NpyHeader> ReadNpyHeader(const File& file) {
  std::array<char, 12> start{};
  if (file.size() >= std::ssize(start)) {
    ABSL_RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(start))));
  }
  if (!std::string_view(start.data(), start.size()).starts_with(kNpyMagic)) {
    return InvalidArgument("it is no .npy file; write it with numpy.save");
  }
  const int length_bytes = start[kNpyMagic.size()] == 1 ? 2 : 4;  // By the format's version.
  const int64_t text_offset = std::ssize(kNpyMagic) + 2 + length_bytes;
  uint32_t length = 0;
  std::memcpy(&length, start.data() + text_offset - length_bytes, length_bytes);
  if (length > kMostNpyHeaderBytes) {
    return absl::DataLossError(absl::StrCat("its header has ", length, " bytes"));
  }
  std::string text(length, ' ');
  ABSL_RETURN_IF_ERROR(file.ReadAt(text_offset, std::as_writable_bytes(std::span(text))));
  NpyHeader header{.data_offset = text_offset + length};
  ABSL_RETURN_IF_ERROR(ParseNpyHeader(text, header));
  return header;
}

// Where the `index`-th element of a column-major array lies in row-major order.
int64_t RowMajorIndex(const Shape& shape, int64_t index) {
  int64_t place = 0;
  for (const int64_t extent : shape) {
    place = place * extent + index % extent;
    index /= extent;
  }
  return place;
}

absl::Status ReadConverting(const File& file, const NpyHeader& header, Tensor& tensor) {
  constexpr int64_t kItemsAtOnce = 1 << 16;
  const int64_t size = header.item_bytes;
  std::vector<std::byte> items;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (i % kItemsAtOnce == 0) {
      items.resize(std::min(kItemsAtOnce, tensor.size() - i) * size);
      ABSL_RETURN_IF_ERROR(file.ReadAt(header.data_offset + i * size, items));
    }
    const std::span item = std::span(items).subspan(i % kItemsAtOnce * size, size);
    if (header.is_big_endian) std::ranges::reverse(item);
    const int64_t place = header.is_column_major ? RowMajorIndex(header.shape, i) : i;
    if (size != sizeof(double)) {
      std::ranges::copy(item, tensor.mutable_data<std::byte>() + place * size);
      continue;
    }
    double wide = 0;
    std::memcpy(&wide, item.data(), sizeof(wide));
    tensor.mutable_data<float>()[place] = static_cast<float>(wide);
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> ReadNpyFile(const File& file) {
  ABSL_ASSIGN_OR_RETURN(const NpyHeader header, ReadNpyHeader(file));
  ABSL_ASSIGN_OR_RETURN(const int64_t count, ByteSize(DType::kUInt8, header.shape));
  if (const int64_t found = file.size() - header.data_offset; found != count * header.item_bytes) {
    return absl::DataLossError(
        absl::StrCat("it has ", found, " bytes of data, but its shape ", ShapeText(header.shape),
                     " takes ", count * header.item_bytes, "; save one whole array in it"));
  }
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(header.dtype(), header.shape));
  const bool is_as_wanted =
      !header.is_big_endian && !header.is_column_major && header.item_bytes != sizeof(double);
  const std::span bytes(tensor.mutable_data<std::byte>(), tensor.size_bytes());
  ABSL_RETURN_IF_ERROR(is_as_wanted ? file.ReadAt(header.data_offset, bytes)
                                    : ReadConverting(file, header, tensor));
  return tensor;
}

}  // namespace

bool IsNpy(std::string_view path) { return absl::EndsWithIgnoreCase(path, ".npy"); }

absl::StatusOr<Tensor> ReadNpy(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const auto file, File::OpenForReading(path));
  absl::StatusOr<Tensor> tensor = ReadNpyFile(*file);
  ABSL_RETURN_IF_ERROR(Prefixed(Quoted(path) + ": ", tensor.status()));
  return tensor;
}

}  // namespace quantd::cli
