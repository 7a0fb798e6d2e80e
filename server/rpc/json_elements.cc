#include "server/rpc/json_elements.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "quantd/v1/tensor.pb.h"
#include "server/engine/random_id.h"
#include "wire/raw_messages.h"

namespace quantd::rpc {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr int kDataField = v1::Tensor::kDataFieldNumber;
constexpr int kFloatsField = v1::Tensor::kFloatsFieldNumber;
constexpr std::string_view kDataStart = R"("data":")";
// Fewer bytes of elements are not worth a marker.
constexpr size_t kLeastBytes = 256;
// That of "-1.00000003e+38", and a comma.
constexpr size_t kMostFloatChars = 16;

absl::Cord DelimitedField(int number, absl::Cord value) {
  std::array<uint8_t, 16> start{};
  uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3 | wire::kDelimited, start.data());
  end = CodedOutputStream::WriteVarint64ToArray(value.size(), end);
  value.Prepend(std::string(start.data(), end));
  return value;
}

// Given the number and the value of a tensor's `data` or `floats`, returns a whole field to take
// its place, or nothing to keep it.
using Replacer = absl::FunctionRef<std::optional<absl::Cord>(int number, std::string_view value)>;

// `bytes` come from protobuf, and so are well-formed. No message of the API contains itself.
absl::Cord ReplaceElements(std::string_view bytes, const Descriptor& type, Replacer replace) {
  CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                         static_cast<int>(bytes.size()));
  absl::Cord result;
  size_t done = 0;
  for (size_t start = 0; const uint32_t tag = input.ReadTag(); start = input.CurrentPosition()) {
    const int number = static_cast<int>(tag >> 3);
    const auto* field = type.FindFieldByNumber(number);
    if (field == nullptr || (tag & 7) != wire::kDelimited) {
      wire::SkipValue(input, tag);
      continue;
    }
    int size = 0;
    if (!input.ReadVarintSizeAsInt(&size) || !input.Skip(size)) break;
    const std::string_view value = bytes.substr(input.CurrentPosition() - size, size);
    std::optional<absl::Cord> other;
    if (field->message_type() != nullptr) {
      other = DelimitedField(number, ReplaceElements(value, *field->message_type(), replace));
    } else if (&type == v1::Tensor::descriptor() &&
               (number == kDataField || number == kFloatsField)) {
      other = replace(number, value);
    }
    if (!other) continue;
    result.Append(bytes.substr(done, start - done));
    result.Append(*std::move(other));
    done = input.CurrentPosition();
  }
  result.Append(bytes.substr(done));
  return result;
}

// The Take functions step over what they return. After a failure, `text` is of no use.
bool TakeSign(std::string_view& text, char sign) {
  text = absl::StripLeadingAsciiWhitespace(text);
  return absl::ConsumePrefix(&text, {&sign, 1});
}

// `text` starts after the opening quote. The result keeps its escapes.
std::string_view TakeString(std::string_view& text) {
  size_t end = text.find('"');
  for (; end != std::string_view::npos; end = text.find('"', end + 1)) {
    const size_t backslashes = end - (text.substr(0, end).find_last_not_of('\\') + 1);
    if (backslashes % 2 == 0) break;
  }
  const std::string_view string = text.substr(0, end);
  text.remove_prefix(std::min(string.size() + 1, text.size()));
  return string;
}

std::optional<float> TakeFloat(std::string_view& text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || std::abs(value) > std::numeric_limits<float>::max()) return {};
  // from_chars also takes "nan", ".5", "5." and "05", which JSON does not.
  const size_t length = end - text.data();
  const std::string_view digits = absl::StripPrefix(text.substr(0, length), "-");
  const size_t point = digits.find('.');
  const auto is_digit = [&](size_t i) {
    return i < digits.size() && absl::ascii_isdigit(digits[i]);
  };
  if (!is_digit(0) || (digits[0] == '0' && is_digit(1)) ||
      (point != std::string_view::npos && !is_digit(point + 1))) {
    return {};
  }
  text.remove_prefix(length);
  return static_cast<float>(value);
}

// These two return the elements' bytes, or none if they are not well-formed.
std::string TakeFloats(std::string_view& text) {
  std::string bytes;
  if (!TakeSign(text, '[')) return {};
  do {
    const std::optional<float> value = TakeFloat(text);
    if (!value) return {};
    bytes.append(std::bit_cast<std::array<char, sizeof(float)>>(*value).data(), sizeof(float));
  } while (TakeSign(text, ','));
  if (!TakeSign(text, ']')) return {};
  return bytes;
}

std::string TakeBase64(std::string_view& text) {
  std::string bytes;
  if (!TakeSign(text, '"')) return {};
  const std::string_view code = TakeString(text);
  if (!absl::Base64Unescape(code, &bytes)) return {};
  // Abseil also takes spaces, and dots for padding.
  const size_t padding = (3 - bytes.size() % 3) % 3;
  if (code.size() != (bytes.size() + padding) / 3 * 4 ||
      !code.ends_with(std::string(padding, '='))) {
    return {};
  }
  return bytes;
}

void AppendFloats(std::string_view bytes, std::string& json) {
  for (size_t i = 0; i < bytes.size(); i += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, bytes.data() + i, sizeof(value));
    if (i > 0) json += ',';
    if (std::isfinite(value)) {
      std::array<char, kMostFloatChars> text{};
      json.append(text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr);
    } else {
      json += std::isnan(value) ? R"("NaN")" : value > 0 ? R"("Infinity")" : R"("-Infinity")";
    }
  }
}

void AppendBase64(std::string_view bytes, std::string& json) {
  constexpr size_t kPieceBytes = 3 << 14;  // A multiple of 3 needs no padding.
  for (size_t i = 0; i < bytes.size(); i += kPieceBytes) {
    json += absl::Base64Escape(bytes.substr(i, kPieceBytes));
  }
}

}  // namespace

RequestElements::RequestElements(std::string_view json) {
  const char* done = json.data();
  for (size_t quote = 0; (quote = json.find('"')) != std::string_view::npos;) {
    const char* start = json.data() + quote;
    json.remove_prefix(quote + 1);
    const std::string_view key = TakeString(json);
    std::string_view after = json;
    if ((key != "floats" && key != "data") || !TakeSign(after, ':')) continue;
    std::string bytes = key == "floats" ? TakeFloats(after) : TakeBase64(after);
    if (bytes.size() < kLeastBytes) continue;
    const std::string marker = engine::RandomId();
    fields_[marker] =
        DelimitedField(key == "floats" ? kFloatsField : kDataField, absl::Cord(std::move(bytes)));
    absl::StrAppend(&rest_, std::string_view(done, start), kDataStart, absl::Base64Escape(marker),
                    "\"");
    json = after;
    done = json.data();
  }
  if (!fields_.empty()) rest_.append(done, json.data() + json.size());
}

std::optional<absl::Cord> RequestElements::Restore(std::string_view bytes, const Descriptor& type) {
  absl::Cord whole =
      ReplaceElements(bytes, type, [&](int, std::string_view marker) -> std::optional<absl::Cord> {
        const auto found = fields_.find(marker);
        if (found == fields_.end()) return std::nullopt;
        return std::move(fields_.extract(found).mapped());
      });
  return fields_.empty() ? std::optional(std::move(whole)) : std::nullopt;
}

ReplyElements::ReplyElements(std::string_view bytes, const Descriptor& type) {
  const auto take_out = [&](int number, std::string_view value) -> std::optional<absl::Cord> {
    if (value.size() < kLeastBytes) return std::nullopt;
    const std::string marker = engine::RandomId();
    elements_[absl::Base64Escape(marker)] = {number == kFloatsField, value};
    return DelimitedField(kDataField, absl::Cord(marker));
  };
  rest_ = std::string(ReplaceElements(bytes, type, take_out));
}

std::string ReplyElements::Restore(std::string_view json) const {
  size_t most = json.size() + 1;
  for (const auto& [marker, elements] : elements_) {
    most += elements.bytes.size() * (elements.are_floats ? kMostFloatChars / sizeof(float) : 2);
  }
  std::string whole;
  whole.reserve(most);
  for (size_t start = 0; (start = json.find(kDataStart)) != std::string_view::npos;) {
    whole += json.substr(0, start);
    json.remove_prefix(start + kDataStart.size());
    const std::string_view text = TakeString(json);
    const auto found = elements_.find(text);
    if (found == elements_.end()) {
      absl::StrAppend(&whole, kDataStart, text, "\"");
    } else if (found->second.are_floats) {
      whole += R"("floats":[)";
      AppendFloats(found->second.bytes, whole);
      whole += ']';
    } else {
      whole += kDataStart;
      AppendBase64(found->second.bytes, whole);
      whole += '"';
    }
  }
  whole += json;
  return whole;
}

}  // namespace quantd::rpc
