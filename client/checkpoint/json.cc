#include "client/checkpoint/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "formats/byte_text.h"
#include "formats/safetensors/file.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

constexpr int64_t kMaxFileBytes = 128 << 20;
// A value takes about 100 bytes of memory, whatever it takes in the file.
constexpr int64_t kMaxValues = 1'000'000;
// Copying and printing a document recurse.
constexpr int kMaxDepth = 100;
constexpr std::string_view kNonFinite[] = {"NaN", "Infinity", "-Infinity"};

// A string that stands for one of kNonFinite.
std::string StandIn(std::string_view word) { return absl::StrCat("\"\\u0000", word, "\""); }

// Turns Python's NaN and Infinity into standard JSON.
absl::StatusOr<std::string> Standardized(std::string_view text) {
  std::string result;
  bool in_string = false;
  int depth = 0;
  int64_t values = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string && c == '\\') {
      result += text.substr(i++, 2);
      continue;
    }
    if (c == '"') in_string = !in_string;
    if (!in_string) {
      depth += (c == '{' || c == '[') - (c == '}' || c == ']');
      if (depth > kMaxDepth) return InvalidArgument("nests deeper than ", kMaxDepth, " levels");
      values += c == ',' || c == '{' || c == '[';
      if (values > kMaxValues) {
        return InvalidArgument("holds more values than the limit of ", kMaxValues,
                               "; remove the largest lists, such as id2label");
      }
    }
    if (!in_string && (c == 'N' || c == 'I' || c == '-')) {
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

// Builds a document in linear time. Json::parse would search an object for each new key.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Json document;
  std::string error;

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*elements*/) override { return Open(); }
  bool start_array(size_t /*elements*/) override { return Open(); }
  bool key(std::string& key) override {
    open_.back().keys.push_back(std::move(key));
    return true;
  }
  bool end_array() override { return Add(Close().values); }
  bool end_object() override {
    Level level = Close();
    Json::object_t members;
    members.reserve(level.keys.size());
    std::unordered_map<std::string_view, Json*> seen;
    for (size_t i = 0; i < level.keys.size(); ++i) {
      Json*& value = seen[level.keys[i]];
      if (value == nullptr) value = &members.emplace_back(level.keys[i], nullptr).second;
      *value = std::move(level.values[i]);  // Of a repeated key the last counts, as in Python.
    }
    return Add(std::move(members));
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& exception) override {
    const std::string_view what = exception.what();
    error = what.substr(what.find("] ") + 2);
    return false;
  }

 private:
  struct Level {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool Open() {
    open_.emplace_back();
    return true;
  }
  Level Close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }
  bool Add(Json value) {
    (open_.empty() ? document : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  std::vector<Level> open_;
};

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

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return InvalidArgument("is UTF-16; save it as UTF-8");
  }
  ABSL_ASSIGN_OR_RETURN(const std::string standard, Standardized(text));
  Builder builder;
  if (!Json::sax_parse(standard, &builder)) {  // It skips a byte-order mark.
    return InvalidArgument("is not valid JSON: ", Quoted(builder.error));
  }
  if (!builder.document.is_object()) return InvalidArgument("holds no JSON object");
  return std::move(builder.document);
}

absl::StatusOr<Json> ReadJsonObject(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  absl::StatusOr<Json> json = ParseJsonObject(text);
  ABSL_RETURN_IF_ERROR(Prefixed(Quoted(path) + " ", json.status()));
  return json;
}

absl::StatusOr<WeightMap> ReadWeightMap(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const Json index, ReadJsonObject(path));
  const Json& files = Member(index, "weight_map");
  if (!files.is_object() || files.empty() ||
      !std::all_of(files.begin(), files.end(), [](const auto& file) { return file.is_string(); })) {
    return InvalidArgument(Quoted(path), " has no weight_map from tensors to the names of files; ",
                           "download it again");
  }
  return files.get<WeightMap>();
}

std::string IndexText(const WeightMap& weight_map, int64_t total_bytes) {
  Json index;
  index["metadata"]["total_size"] = total_bytes;
  Json& files = index["weight_map"];
  for (const auto& [name, file] : weight_map) AddMember(files, name, file);
  return JsonText(index);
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

void AddMember(Json& object, std::string key, Json value) {
  if (object.is_null()) object = Json::object();
  object.get_ref<Json::object_t&>().emplace_back(std::move(key), std::move(value));
}

std::string Word(const Json& json, std::string_view key) {
  const Json& value = Member(json, key);
  return value.is_string() ? absl::AsciiStrToLower(value.get_ref<const std::string&>()) : "";
}

}  // namespace quantd::checkpoint
