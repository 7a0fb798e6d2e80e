#include "client/checkpoint/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "client/checkpoint/transpose.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDiffusersStem = "diffusion_pytorch_model";

// A model may have more shards than a process has descriptors.
absl::StatusOr<Shard> OpenShard(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(
      SafetensorsReader reader,
      SafetensorsReader::Open(path, SafetensorsReader::Descriptor::kOpenedForEachRead));
  return Shard{path, std::move(reader)};
}

// `config` itself, unless it holds that of a language model.
const Json* TextConfig(const Json* config) {
  for (const char* key : kInnerConfigKeys) {
    if (Member(*config, key).is_object()) return TextConfig(&Member(*config, key));
  }
  return config;
}

// A multimodal config may have a setting only for its language model.
const Json& Setting(const Json& config, std::initializer_list<std::string_view> keys) {
  for (const Json* one : {&config, TextConfig(&config)}) {
    for (const std::string_view key : keys) {
      if (!Member(*one, key).is_null()) return Member(*one, key);
    }
  }
  return Member(config, *keys.begin());
}

void RestoreFormerSettings(Json& config) {
  const Json former = Member(config, kFormerSettingsKey);
  if (!former.is_object()) return;
  config.erase(kFormerSettingsKey);
  for (const auto& [key, value] : former.items()) {
    config[key] = value;
    if (value.is_null()) config.erase(key);
  }
}

absl::StatusOr<Json> FindQuantization(const fs::path& folder, const Json& config) {
  Json found = Setting(config, {"quantization_config", "compression_config"});
  if (Member(config, "quantization").is_object() && Word(found, "quant_method").empty()) {
    found = config["quantization"];
    found["quant_method"] = found.contains("quant_algo") ? "modelopt" : "mlx";
  }
  if (Member(found, "quantization").is_object()) found.update(Json(found["quantization"]));
  if (Word(found, "quant_method").empty() && found.contains("quant_algo")) {
    found["quant_method"] = "modelopt";
  }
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
  checkpoint.architecture_ = std::make_shared<Architecture>(checkpoint.ReadSettings());
  return checkpoint;
}

absl::Status Checkpoint::OpenFolder() {
  const fs::path folder = path_;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder));
  if (IsListed(folder / "config.json")) {
    ABSL_ASSIGN_OR_RETURN(Json config, ReadJsonObject(folder / "config.json"));
    RestoreFormerSettings(config);
    config_ = std::make_shared<Json>(std::move(config));
  }
  ABSL_ASSIGN_OR_RETURN(Json quantization, FindQuantization(folder, *config_));
  quantization_ = std::make_shared<Json>(std::move(quantization));

  ABSL_RETURN_IF_ERROR(OpenModel(names));
  return OpenOthers(names);
}

absl::Status Checkpoint::OpenModel(const std::vector<std::string>& names) {
  const fs::path folder = path_;
  const auto has_shards = [&](std::string_view stem) {
    return std::ranges::any_of(names, [&](const auto& name) { return IsShardName(name, stem); });
  };
  if (!has_shards(stem_) && has_shards(kDiffusersStem)) stem_ = kDiffusersStem;
  const std::string whole = stem_ + ".safetensors";
  const bool has_whole = IsListed(folder / whole);
  std::string index = absl::StrCat(whole, kIndexSuffix);
  std::vector<std::string> files;
  for (const std::string& name : names) {
    if (!has_shards(stem_) && name.ends_with(".safetensors.index.json")) index = name;
    if (name.ends_with(".safetensors")) files.push_back(name);
  }
  if (IsListed(folder / index)) {
    ABSL_ASSIGN_OR_RETURN(const WeightMap weight_map, ReadWeightMap(folder / index));
    const auto lists_whole = [&](const auto& item) { return item.second == whole; };
    if (!has_whole || std::ranges::any_of(weight_map, lists_whole)) {
      return OpenIndex(folder / index, weight_map);
    }
    second_copies_.push_back(index);
  }
  for (const std::string& file : files) {
    if (!has_whole || file == whole || !IsShardName(file, stem_)) continue;
    return InvalidArgument(Quoted((folder / whole).string()), " lies beside shards such as ",
                           Quoted(file), ", and loaders differ in which they take; remove the ",
                           "older of the two models");
  }
  if (has_whole) return OpenOnlyShard(folder / whole);
  if (files.empty()) return NoSafetensors(folder, names);
  if (files.size() == 1 && !absl::StrContains(files[0], "-of-")) {
    return OpenOnlyShard(folder / files[0]);
  }
  return absl::NotFoundError(absl::StrCat(
      Quoted((folder / index).string()), " is missing, and would say which files besides ",
      Quoted(files[0]), " make up the model; download it, or name one file"));
}

// Each other safetensors file is part of a whole second copy, or has only further tensors.
absl::Status Checkpoint::OpenOthers(const std::vector<std::string>& names) {
  std::set<std::string> opened;
  for (const Shard& shard : shards_) opened.insert(fs::path(shard.path).lexically_normal());
  std::set<std::string> repeated;
  std::vector<std::string> copies;
  std::vector<Shard> extras;
  for (const std::string& name : names) {
    const fs::path path = fs::path(path_) / name;
    if (!name.ends_with(".safetensors") || opened.contains(path.lexically_normal())) continue;
    if (name.starts_with("consolidated")) {  // Mistral's copy, under other names.
      second_copies_.push_back(name);
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(Shard shard, OpenShard(path));
    size_t known = 0;
    for (const auto& [tensor, entry] : shard.reader.entries()) {
      if (!entries_.contains(tensor)) continue;
      repeated.insert(tensor);
      ++known;
    }
    if (known == shard.reader.entries().size()) {
      copies.push_back(name);
    } else if (known > 0 || IsShardName(name, stem_)) {
      return InvalidArgument(Quoted(path.string()), " has tensors that the model lacks, but the ",
                             "index does not list it; add it there, or move it out of the folder");
    } else {
      extras.push_back(std::move(shard));
    }
  }
  if (!repeated.empty() && repeated.size() < entries_.size()) {
    return InvalidArgument(Quoted(path_), " has some of the model's tensors again in ",
                           NamesText(copies), "; move the older ones out of the folder");
  }
  second_copies_.insert(second_copies_.end(), copies.begin(), copies.end());
  for (Shard& shard : extras) {
    for (const auto& [tensor, entry] : shard.reader.entries()) {
      if (!entries_.contains(tensor)) continue;
      return InvalidArgument(Quoted(tensor), " is in both ", Quoted(shards_[ShardOf(tensor)].path),
                             " and ", Quoted(shard.path), "; move one out of the folder");
    }
    shard.is_extra = true;
    AddShard(std::move(shard));
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::OpenOnlyShard(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(Shard shard, OpenShard(path));
  AddShard(std::move(shard));
  return absl::OkStatus();
}

// Loaders take all that a shard holds, whether the index lists it or not.
void Checkpoint::AddShard(Shard shard) {
  const size_t number = shards_.size();
  for (const auto& [name, entry] : shard.reader.entries()) {
    if (shard_of_.emplace(name, number).first->second == number) entries_[name] = entry;
  }
  shards_.push_back(std::move(shard));
}

absl::Status Checkpoint::OpenIndex(const std::string& index_path, const WeightMap& weight_map) {
  const std::string index_name = Quoted(index_path);
  std::map<std::string, size_t> numbers;
  for (const auto& [name, file] : weight_map) numbers[file];
  std::vector<Shard> shards;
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
    number = shards.size();
    ABSL_ASSIGN_OR_RETURN(shards.emplace_back(), OpenShard(path));
  }
  for (const auto& [name, file] : weight_map) {
    shard_of_[name] = numbers[file];
    if (!shards[numbers[file]].reader.entries().contains(name)) {
      return InvalidArgument(index_name, " puts ", Quoted(name), " in ", Quoted(file),
                             ", which lacks it; download the model again");
    }
  }
  for (Shard& shard : shards) AddShard(std::move(shard));
  return absl::OkStatus();
}

ModelSettings Checkpoint::ReadSettings() const {
  const Json& text = *TextConfig(&config());
  ModelSettings result{.model_type = Word(config(), "model_type")};
  if (&text != &config()) result.text_model_type = Word(text, "model_type");
  for (const char* half : {"encoder", "decoder"}) {
    if (const Json& inner = Member(config(), half); inner.is_object()) {
      result.half_types[half] = Word(inner, "model_type");
    }
  }
  if (const Json& size = Member(text, "hidden_size"); size.is_number_integer()) {
    result.hidden_size = size.get<int64_t>();
  }
  if (const Json& ties = Setting(config(), {"tie_word_embeddings"}); ties.is_boolean()) {
    result.ties_embeddings = ties.get<bool>();
  }
  result.dtype = dtype();
  for (const auto& [name, entry] : entries_) {
    if (result.dtype) break;
    if (name.ends_with(".weight") && entry.dtype() && IsWideFloat(*entry.dtype())) {
      result.dtype = entry.dtype();
    }
  }
  const SafetensorsMetadata& metadata = shards_[0].reader.metadata();
  if (result.model_type.empty() && metadata.contains(kModelTypeKey)) {
    result.model_type = metadata.at(kModelTypeKey);
  }
  if (result.model_type.empty()) result.model_type = GuessModelType(entries_);
  return result;
}

std::optional<DType> Checkpoint::dtype() const {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    if (Setting(config(), {"dtype", "torch_dtype"}) == Name(dtype)) return dtype;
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
  if (!is_folder_) return SideFiles{};
  ABSL_ASSIGN_OR_RETURN(SideFiles files, FindSideFiles(path_, Word(config(), "model_type")));
  files.left_out.insert(files.left_out.end(), second_copies_.begin(), second_copies_.end());
  return files;
}

}  // namespace quantd::checkpoint
