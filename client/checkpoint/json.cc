#include "client/checkpoint/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "formats/byte_text.h"
#include "formats/safetensors/file.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// The index of a model with a million tensors takes less.
constexpr int64_t kMaxFileBytes = 128 << 20;
// Copying and printing a document recurse.
constexpr int kMaxDepth = 100;
constexpr std::string_view kNonFinite[] = {"NaN", "Infinity", "-Infinity"};

// A string that stands for one of kNonFinite.
std::string StandIn(std::string_view word) { return absl::StrCat("\"\\u0000", word, "\""); }

// Standard JSON for Python's.
absl::StatusOr<std::string> Standardized(std::string_view text) {
  std::string result;
  bool in_string = false;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string && c == '\\') {
      result += text.substr(i++, 2);
      continue;
    }
    if (c == '"') in_string = !in_string;
    if (!in_string) {
      depth += (c == '{' || c == '[') - (c == '}' || c == ']');
      if (depth > kMaxDepth) return InvalidArgument("it nests deeper than ", kMaxDepth, " levels");
      const auto* word = std::ranges::find_if(
          kNonFinite, [&](std::string_view word) { return text.substr(i).starts_with(word); });
      if (word != std::end(kNonFinite)) {
        result += StandIn(*word);
        i += word->size() - 1;
        continue;
      }
    }
    result += c;
  }
  return result;
}

template <typename Document>
absl::StatusOr<Document> ParseObject(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return InvalidArgument("it is UTF-16; save it as UTF-8");
  }
  ABSL_ASSIGN_OR_RETURN(const std::string standard, Standardized(text));
  try {
    Document json = Document::parse(standard);  // It skips a byte-order mark.
    if (json.is_object()) return json;
    return InvalidArgument("it holds no object");
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    return InvalidArgument(Quoted(what.substr(what.find("] ") + 2)));
  }
}

template <typename Document>
absl::StatusOr<Document> ReadObject(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  absl::StatusOr<Document> json = ParseObject<Document>(text);
  ABSL_RETURN_IF_ERROR(Prefixed(Quoted(path) + " is not valid JSON: ", json.status()));
  return json;
}

}  // namespace

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const auto file, File::OpenForReading(path));
  if (file->size() > kMaxFileBytes) {
    return InvalidArgument(Quoted(path), " takes ", ByteText(file->size()), ", but may take ",
                           ByteText(kMaxFileBytes), "; check that it is the right file");
  }
  std::string text(file->size(), '\0');
  ABSL_RETURN_IF_ERROR(file->ReadAt(0, std::as_writable_bytes(std::span(text))));
  if (!text.starts_with("version https://git-lfs")) return text;
  return InvalidArgument(Quoted(path), " is a Git LFS pointer and not the file itself; ",
                         "fetch that with `git lfs pull`");
}

absl::StatusOr<Json> ReadJsonObject(const std::string& path) { return ReadObject<Json>(path); }

// An index may have 100,000 keys, and Json finds each by a linear search.
absl::StatusOr<WeightMap> ReadWeightMap(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(nlohmann::json index, ReadObject<nlohmann::json>(path));
  const nlohmann::json& files = index["weight_map"];
  if (!files.is_object() || files.empty() ||
      !std::all_of(files.begin(), files.end(), [](const auto& file) { return file.is_string(); })) {
    return InvalidArgument(Quoted(path), " has no weight_map from tensors to the names of files; ",
                           "download it again");
  }
  return files.get<WeightMap>();
}

std::string IndexText(const WeightMap& weight_map, int64_t total_bytes) {
  nlohmann::json index;
  index["metadata"]["total_size"] = total_bytes;
  index["weight_map"] = weight_map;
  return index.dump(2) + "\n";
}

std::string JsonText(const Json& json) {
  std::string text = json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  for (const std::string_view word : kNonFinite)
    absl::StrReplaceAll({{StandIn(word), word}}, &text);
  return text + "\n";
}

const Json& Member(const Json& json, std::string_view key) {
  static const absl::NoDestructor<Json> null;
  const auto found = json.find(key);
  return found == json.end() ? *null : *found;
}

std::string Word(const Json& json, std::string_view key) {
  const Json& value = Member(json, key);
  return value.is_string() ? absl::AsciiStrToLower(value.get_ref<const std::string&>()) : "";
}

}  // namespace quantd::checkpoint
