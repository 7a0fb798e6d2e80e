#include "formats/safetensors/header.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "formats/status.h"

namespace quantd {
namespace {

using Json = nlohmann::json;

struct TypeInfo {
  std::string_view name;
  int bits;
  std::optional<DType> dtype;
};

constexpr TypeInfo kTypes[] = {
    {"F32", 32, DType::kFloat32},
    {"F16", 16, DType::kFloat16},
    {"BF16", 16, DType::kBFloat16},
    {"F8_E4M3", 8, DType::kE4m3},
    {"I8", 8, DType::kInt8},
    {"U8", 8, DType::kUInt8},
    {"I16", 16, DType::kInt16},
    {"I32", 32, DType::kInt32},
    {"I64", 64, DType::kInt64},
    {"BOOL", 8},
    {"U16", 16},
    {"U32", 32},
    {"U64", 64},
    {"F64", 64},
    {"C64", 64},
    {"F4", 4},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F8_E5M2", 8},
    {"F8_E8M0", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8},
};

TypeInfo FindType(std::string_view name) {
  const auto* type = std::ranges::find(kTypes, name, &TypeInfo::name);
  return type == std::end(kTypes) ? TypeInfo{} : *type;
}

// Takes the parser's events and stops at the first that the format does not allow, so that no
// document is built from a hostile header. Depth 1 holds the names, 2 a tensor's fields or the
// metadata, and 3 the numbers of a shape or of offsets.
class HeaderParser final : public nlohmann::json_sax<Json> {
 public:
  SafetensorsHeader header;
  std::string error;

  bool start_object(size_t /*elements*/) override {
    if (depth_ > 1) return Unexpected();
    ++depth_;
    entry_ = {};
    offsets_.clear();
    fields_.clear();
    return true;
  }
  bool key(std::string& key) override {
    bool repeated = false;
    if (depth_ == 1) {
      name_ = key;
      field_.clear();
      repeated = InMetadata() ? std::exchange(has_metadata_, true) : header.entries.contains(key);
    } else {
      field_ = key;
      repeated = InMetadata() ? header.metadata.contains(key) : !fields_.insert(key).second;
    }
    return !repeated || Fail(Quoted(key), " appears twice");
  }
  bool string(std::string& value) override {
    if (depth_ != 2 || (!InMetadata() && field_ != "dtype")) return Unexpected();
    (InMetadata() ? header.metadata[field_] : entry_.type) = value;
    return true;
  }
  bool start_array(size_t /*elements*/) override {
    if (depth_ != 2 || InMetadata() || (field_ != "shape" && field_ != "data_offsets")) {
      return Unexpected();
    }
    ++depth_;
    return true;
  }
  bool number_unsigned(uint64_t value) override {
    constexpr size_t kMaxExtents = 64;  // NumPy's limit.
    Shape& numbers = field_ == "shape" ? entry_.shape : offsets_;
    if (depth_ != 3 || numbers.size() == kMaxExtents || !std::in_range<int64_t>(value)) {
      return Unexpected();
    }
    numbers.push_back(static_cast<int64_t>(value));
    return true;
  }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool end_object() override {
    if (--depth_ == 0 || InMetadata()) return true;
    if (fields_.size() != 3 || offsets_.size() != 2 || offsets_[0] > offsets_[1]) {
      return Fail(Quoted(name_), " needs a dtype, a shape and two ascending data_offsets");
    }
    entry_.offset = offsets_[0];
    entry_.size_bytes = offsets_[1] - offsets_[0];
    header.entries.emplace(name_, std::move(entry_));
    return true;
  }
  bool null() override { return (depth_ == 1 && InMetadata()) || Unexpected(); }
  bool boolean(bool /*value*/) override { return Unexpected(); }
  bool number_integer(int64_t /*value*/) override { return Unexpected(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return Unexpected(); }
  bool binary(binary_t& /*value*/) override { return Unexpected(); }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return Fail("it is not valid JSON at byte ", position);
  }

 private:
  template <typename... Parts>
  bool Fail(const Parts&... parts) {
    error = absl::StrCat(parts...);
    return false;
  }
  bool Unexpected() {
    return Fail(field_.empty() ? "" : Quoted(field_) + " of ", Quoted(name_),
                " has a value that the format does not allow");
  }
  bool InMetadata() const { return name_ == kSafetensorsMetadataKey; }

  int depth_ = 0;
  bool has_metadata_ = false;
  std::string name_;
  std::string field_;
  std::set<std::string> fields_;
  SafetensorsEntry entry_;
  Shape offsets_;
};

template <typename... Parts>
absl::Status BadHeader(const Parts&... parts) {
  return InvalidArgument("has a bad header: ", parts...);
}

absl::Status CheckSize(const std::string& name, const SafetensorsEntry& entry) {
  int64_t bits = FindType(entry.type).bits;
  if (bits == 0) return BadHeader(Quoted(name), " has the unknown dtype ", Quoted(entry.type));
  bool overflows = false;
  for (const int64_t extent : entry.shape) overflows |= __builtin_mul_overflow(bits, extent, &bits);
  if (!overflows && bits % 8 == 0 && bits / 8 == entry.size_bytes) return absl::OkStatus();
  return BadHeader(Quoted(name), " has ", entry.size_bytes, " bytes, which is not the size of ",
                   entry.type, " ", ShapeText(entry.shape));
}

absl::Status CheckCoverage(const SafetensorsEntries& entries, int64_t data_bytes) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> ranges;
  for (const auto& [name, entry] : entries) {
    ranges.emplace_back(entry.offset, entry.size_bytes, name);
  }
  std::ranges::sort(ranges);
  int64_t end = 0;
  for (const auto& [offset, size, name] : ranges) {
    if (offset != end) {
      return BadHeader(Quoted(name), offset < end ? " overlaps another tensor" : " follows a gap");
    }
    end += size;
  }
  if (end > data_bytes) {
    return InvalidArgument("is truncated: it has ", data_bytes, " of ", end,
                           " bytes of tensors; download or copy it again");
  }
  if (end < data_bytes) return BadHeader(data_bytes - end, " bytes follow the last tensor");
  return absl::OkStatus();
}

}  // namespace

std::optional<DType> SafetensorsEntry::dtype() const { return FindType(type).dtype; }

std::string_view SafetensorsTypeName(DType dtype) {
  return std::ranges::find(kTypes, std::optional(dtype), &TypeInfo::dtype)->name;
}

int SafetensorsTypeBits(std::string_view type) { return FindType(type).bits; }

absl::StatusOr<SafetensorsHeader> ParseSafetensorsHeader(std::string_view text,
                                                         int64_t data_bytes) {
  // The JSON parser would take a NUL for the end of the text.
  if (!text.starts_with('{') || text.find('\0') != std::string_view::npos) {
    return BadHeader("it is not a JSON object");
  }
  HeaderParser parser;
  if (!Json::sax_parse(text, &parser)) return BadHeader(parser.error);
  for (const auto& [name, entry] : parser.header.entries) {
    ABSL_RETURN_IF_ERROR(CheckSize(name, entry));
  }
  ABSL_RETURN_IF_ERROR(CheckCoverage(parser.header.entries, data_bytes));
  return std::move(parser.header);
}

absl::StatusOr<std::string> FormatSafetensorsHeader(const SafetensorsHeader& header) {
  Json json = Json::object();
  if (!header.metadata.empty()) json[kSafetensorsMetadataKey] = header.metadata;
  for (const auto& [name, entry] : header.entries) {
    json[name] = {{"dtype", entry.type},
                  {"shape", entry.shape},
                  {"data_offsets", {entry.offset, entry.offset + entry.size_bytes}}};
  }
  std::string text;
  try {
    text = json.dump();
  } catch (const Json::type_error&) {
    return InvalidArgument("cannot be written: tensor names and metadata must be UTF-8");
  }
  text.resize(RoundUp(text.size(), 8), ' ');
  if (text.size() > kMaxSafetensorsHeaderBytes) {
    return InvalidArgument("cannot be written: its header would take ", text.size(),
                           " bytes, and the format allows ", kMaxSafetensorsHeaderBytes);
  }
  return text;
}

}  // namespace quantd
