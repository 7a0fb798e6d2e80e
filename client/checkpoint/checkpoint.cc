#include "client/checkpoint/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/transpose.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexSuffix = ".index.json";
constexpr std::string_view kPickleSuffixes[] = {".bin", ".pt", ".pth", ".ckpt"};
constexpr std::string_view kOtherWeightSuffixes[] = {
    ".safetensors", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite", ".npz"};
constexpr std::string_view kOlderConfigs[] = {"hf_quant_config.json", "quantize_config.json",
                                              "quant_config.json", "quantization_config.json"};

bool EndsWithAny(std::string_view name, std::span<const std::string_view> suffixes) {
  return std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

bool IsWeightFile(std::string_view name) {
  name = absl::StripSuffix(name, kIndexSuffix);
  return EndsWithAny(name, kPickleSuffixes) || EndsWithAny(name, kOtherWeightSuffixes);
}

// A link counts even if it leads nowhere, so that opening it says so.
bool IsListed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

// In order, without the hidden ones.
absl::StatusOr<std::vector<std::string>> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator i(folder, error); !error && i != end(i); i.increment(error)) {
    if (std::string name = i->path().filename(); !name.starts_with('.')) names.push_back(name);
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot list " + Quoted(folder.string()));
  std::ranges::sort(names);
  return names;
}

absl::Status NoSafetensors(const fs::path& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const std::string path = Quoted((folder / name).string());
    if (name.ends_with(".gguf")) {
      return InvalidArgument(path, " is a GGUF file, and the only weights in its folder; ",
                             "use the model's safetensors files");
    }
    if (EndsWithAny(name, kPickleSuffixes) && name != "training_args.bin") {
      return InvalidArgument(path, " is a PyTorch pickle, which quantd does not open, and its ",
                             "folder has no other weights; save the model as safetensors");
    }
  }
  return InvalidArgument(
      Quoted(folder.string()),
      " has no .safetensors file; name the folder that holds the model's weights");
}

absl::StatusOr<Json> FindQuantization(const fs::path& folder, const Json& config) {
  Json found = Member(config, "quantization_config");
  if (found.is_null()) found = Member(config, "compression_config");
  if (found.is_null()) found = Member(Member(config, "text_config"), "quantization_config");
  if (!found.is_null() && !found.is_object()) {
    return InvalidArgument("quantization_config in ", Quoted((folder / "config.json").string()),
                           " is no object; correct it or remove it");
  }
  if (!Word(found, "quant_method").empty()) return found;
  for (const std::string_view name : kOlderConfigs) {
    if (!IsListed(folder / name)) continue;
    ABSL_ASSIGN_OR_RETURN(found, ReadJsonObject(folder / name));
    if (Member(found, "quantization").is_object()) {
      found = Json(found["quantization"]);
      found["quant_method"] = "modelopt";
    } else if (Word(found, "quant_method").empty()) {
      found["quant_method"] =
          found.contains("w_bit") || found.contains("zero_point") ? "awq" : "gptq";
    }
    break;
  }
  return found;
}

// Adds the files below `folder`, which is relative to `root`. Links to folders are not followed.
absl::Status AddFiles(const fs::path& root, const fs::path& folder,
                      std::vector<std::string>& files) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(root / folder));
  for (const std::string& name : names) {
    std::error_code error;
    if (fs::is_directory(fs::symlink_status(root / folder / name, error))) {
      ABSL_RETURN_IF_ERROR(AddFiles(root, folder / name, files));
    } else if (!fs::is_directory(root / folder / name, error)) {
      files.push_back(folder / name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& path) {
  Checkpoint checkpoint;
  checkpoint.path_ = path;
  checkpoint.config_ = std::make_shared<Json>(Json::object());
  checkpoint.quantization_ = std::make_shared<Json>();
  std::error_code error;
  checkpoint.is_folder_ = fs::is_directory(path, error);
  ABSL_RETURN_IF_ERROR(checkpoint.is_folder_ ? checkpoint.OpenFolder()
                                             : checkpoint.OpenOnlyShard(path));
  return checkpoint;
}

absl::Status Checkpoint::OpenFolder() {
  const fs::path folder = path_;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder));
  if (IsListed(folder / "config.json")) {
    ABSL_ASSIGN_OR_RETURN(Json config, ReadJsonObject(folder / "config.json"));
    config_ = std::make_shared<Json>(std::move(config));
  }
  ABSL_ASSIGN_OR_RETURN(Json quantization, FindQuantization(folder, *config_));
  quantization_ = std::make_shared<Json>(std::move(quantization));

  // In the order in which transformers looks, and then under any other name.
  if (IsListed(folder / "model.safetensors")) return OpenOnlyShard(folder / "model.safetensors");
  const fs::path usual_index = folder / "model.safetensors.index.json";
  if (IsListed(usual_index)) return OpenIndex(usual_index);
  std::vector<std::string> files;
  for (const std::string& name : names) {
    if (name.ends_with(".safetensors.index.json")) return OpenIndex(folder / name);
    if (name.ends_with(".safetensors")) files.push_back(name);
  }
  if (files.empty()) return NoSafetensors(folder, names);
  if (files.size() == 1 && !absl::StrContains(files[0], "-of-")) {
    return OpenOnlyShard(folder / files[0]);
  }
  return absl::NotFoundError(
      absl::StrCat(Quoted(usual_index.string()), " is missing, and would say which files besides ",
                   Quoted(files[0]), " make up the model; download it, or name one file"));
}

absl::Status Checkpoint::OpenOnlyShard(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(shards_.emplace_back(), SafetensorsReader::Open(path));
  entries_ = shards_[0].entries();
  for (const auto& [name, entry] : entries_) shard_of_[name] = 0;
  return absl::OkStatus();
}

absl::Status Checkpoint::OpenIndex(const std::string& index_path) {
  const std::string index_name = Quoted(index_path);
  ABSL_ASSIGN_OR_RETURN(const auto weight_map, ReadWeightMap(index_path));
  std::map<std::string, size_t> numbers;
  for (const auto& [name, file] : weight_map) numbers[file];
  for (auto& [file, number] : numbers) {
    // The files themselves may be links to anywhere, as those of the Hugging Face cache are.
    const fs::path relative = file;
    if (relative.is_absolute() || std::ranges::count(relative, "..") > 0 ||
        absl::StrContains(file, '\0')) {
      return InvalidArgument(index_name, " names the shard ", Quoted(file),
                             ", which is outside its folder; correct the index");
    }
    const fs::path path = fs::path(path_) / relative;
    std::error_code error;
    if (!fs::exists(path, error) && !error) {
      return absl::NotFoundError(absl::StrCat("the shard ", Quoted(path.string()), " is missing",
                                              IsListed(path) ? " (a broken link)" : "", ", but ",
                                              index_name, " needs it; download it again"));
    }
    number = shards_.size();
    ABSL_ASSIGN_OR_RETURN(shards_.emplace_back(), SafetensorsReader::Open(path));
  }
  for (const auto& [name, file] : weight_map) {
    shard_of_[name] = numbers[file];
    if (!shards_[shard_of_[name]].entries().contains(name)) {
      return InvalidArgument(index_name, " puts ", Quoted(name), " in ", Quoted(file),
                             ", which lacks it; download the model again");
    }
  }
  // Loaders take all that a shard holds, whether the index lists it or not.
  for (size_t i = 0; i < shards_.size(); ++i) {
    for (const auto& [name, entry] : shards_[i].entries()) {
      if (shard_of_.emplace(name, i).first->second == i) entries_[name] = entry;
    }
  }
  return absl::OkStatus();
}

Architecture Checkpoint::architecture() const {
  Architecture result{.model_type = Word(config(), "model_type")};
  const Json& text = Member(config(), "text_config");
  const Json& hidden_size = Member(text.is_object() ? text : config(), "hidden_size");
  if (hidden_size.is_number_integer()) result.hidden_size = hidden_size.get<int64_t>();
  const SafetensorsMetadata& metadata = shards_[0].metadata();
  if (result.model_type.empty() && metadata.contains(kModelTypeKey)) {
    result.model_type = metadata.at(kModelTypeKey);
  }
  if (result.model_type.empty()) result.model_type = GuessModelType(entries_);
  return result;
}

std::optional<DType> Checkpoint::dtype() const {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    const bool has_new_key = !Word(config(), "dtype").empty();
    if (Word(config(), has_new_key ? "dtype" : "torch_dtype") == Name(dtype)) return dtype;
  }
  return std::nullopt;
}

absl::StatusOr<Tensor> Checkpoint::ReadRows(const Matrix& matrix, int64_t first,
                                            int64_t count) const {
  const SafetensorsReader& reader = ReaderOf(matrix.tensor);
  const int64_t start = matrix.expert * matrix.stored_rows * matrix.k;
  first += matrix.first_row;
  if (!matrix.transposed) {
    return reader.ReadPart(matrix.tensor, start + first * matrix.k, {count, matrix.k});
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor stored,
                        reader.ReadPart(matrix.tensor, start, {matrix.k, matrix.stored_rows}));
  return TransposeColumns(stored, first, count);
}

absl::StatusOr<SideFiles> Checkpoint::ListSideFiles() const {
  SideFiles result;
  if (!is_folder_) return result;
  const fs::path root = path_;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(root));
  for (const std::string& name : names) {
    std::error_code error;
    if (fs::is_directory(root / name, error)) {
      std::vector<std::string> files;
      ABSL_RETURN_IF_ERROR(AddFiles(root, name, files));
      // A module of sentence-transformers, such as 2_Dense, needs its own weights.
      const bool is_module = absl::ascii_isdigit(name[0]) && IsListed(root / "modules.json");
      if (is_module || std::ranges::none_of(files, IsWeightFile)) {
        result.copied.insert(result.copied.end(), files.begin(), files.end());
      } else {
        result.left_out.push_back(name + "/");
      }
    } else if (IsWeightFile(name)) {
      const bool is_ours = name.starts_with("model") && absl::StrContains(name, ".safetensors");
      if (!is_ours) result.left_out.push_back(name);
    } else if (name == "recipe.yaml") {  // It says how llm-compressor made the source.
      result.left_out.push_back(name);
    } else if (name != "config.json" && std::ranges::count(kOlderConfigs, name) == 0) {
      result.copied.push_back(name);
    }
  }
  for (const std::string& name : result.copied) {
    if (name.starts_with("tokenizer")) {
      ABSL_RETURN_IF_ERROR(ReadSmallFile(root / name).status());
    }
  }
  return result;
}

}  // namespace quantd::checkpoint
