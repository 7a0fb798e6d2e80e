#include "client/checkpoint/folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/json.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

namespace fs = std::filesystem;

// Shell patterns, separated by spaces.
constexpr std::string_view kPickles = "*.bin *.pt *.pth *.ckpt";
constexpr std::string_view kSecondCopies =
    "*.gguf *.h5 *.msgpack *.onnx *.onnx_data *.ot *.tflite *pytorch_model* openvino_*model* "
    "consolidated* model.bin model.pt model.pth model.ckpt* model.npz weights.npz optimizer.*";
constexpr std::string_view kFoldersOfCopies = "original onnx openvino coreml metal checkpoint-*";
constexpr std::string_view kSettings =
    "config.json generation_config.json tokenizer.json tokenizer_config.json tokenizer.model "
    "tokenizer.model.v[0-9] special_tokens_map.json added_tokens.json vocab.json vocab.txt "
    "merges.txt spiece.model sentencepiece.bpe.model normalizer.json tekken.json "
    "chat_template.jinja "
    "chat_template.json preprocessor_config.json processor_config.json "
    "video_preprocessor_config.json";

bool MatchesAny(std::string_view name, std::string_view patterns) {
  const std::vector<std::string> all = absl::StrSplit(patterns, ' ');
  return std::ranges::any_of(all, [name = std::string(name)](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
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

// Other folders with weights hold further parts of the model, such as a speech tokenizer.
bool HoldsSecondCopy(const fs::path& folder, const std::vector<std::string>& files,
                     std::string_view model_type) {
  const std::string name = folder.filename();
  if (absl::ascii_isdigit(name[0]) && IsListed(folder.parent_path() / "modules.json")) {
    return false;  // A module of sentence-transformers, such as 2_Dense.
  }
  const auto has = [&](std::string_view patterns) {
    return std::ranges::any_of(files, [&](const auto& file) { return MatchesAny(file, patterns); });
  };
  if (MatchesAny(name, kFoldersOfCopies) || has("*.gguf")) return true;
  if (!has("*.safetensors") && !has(kPickles)) return has(kSecondCopies);
  const absl::StatusOr<Json> config = ReadJsonObject(folder / "config.json");
  return config.ok() && Word(*config, "model_type") == model_type;
}

}  // namespace

bool IsListed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

absl::StatusOr<std::vector<std::string>> NamesIn(const fs::path& folder, bool with_hidden) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator i(folder, error); !error && i != end(i); i.increment(error)) {
    const std::string name = i->path().filename();
    if (with_hidden || !name.starts_with('.')) names.push_back(name);
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot list " + Quoted(folder.string()));
  std::ranges::sort(names);
  return names;
}

bool IsShardName(std::string_view name, std::string_view stem) {
  return absl::ConsumePrefix(&name, stem) &&
         MatchesAny(name, ".safetensors .safetensors.index.json -[0-9]*-of-*[0-9].safetensors");
}

bool IsSettingsName(std::string_view name) {
  return MatchesAny(name, kSettings) || std::ranges::count(kOlderConfigs, name) > 0;
}

absl::Status NoSafetensors(const fs::path& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const std::string path = Quoted((folder / name).string());
    if (name.ends_with(".gguf")) {
      return InvalidArgument(path, " is a GGUF file, and the only weights in its folder; ",
                             "use the model's safetensors files");
    }
    if (MatchesAny(name, kPickles) && name != "training_args.bin") {
      return InvalidArgument(path, " is a PyTorch pickle, which quantd does not open, and its ",
                             "folder has no other weights; save the model as safetensors");
    }
  }
  return InvalidArgument(
      Quoted(folder.string()),
      " has no .safetensors file; name the folder that holds the model's weights");
}

absl::StatusOr<SideFiles> FindSideFiles(const fs::path& folder, std::string_view model_type) {
  SideFiles result;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder));
  for (const std::string& name : names) {
    std::error_code error;
    if (fs::is_directory(folder / name, error)) {
      std::vector<std::string> files;
      ABSL_RETURN_IF_ERROR(AddFiles(folder, name, files));
      if (HoldsSecondCopy(folder / name, files, model_type)) {
        result.left_out.push_back(name + "/");
      } else {
        result.copied.insert(result.copied.end(), files.begin(), files.end());
      }
    } else if (MatchesAny(name, "*.safetensors *.safetensors.index*.json")) {
      continue;
    } else if (MatchesAny(name, kSecondCopies) || name == "recipe.yaml") {
      result.left_out.push_back(name);  // A recipe says how llm-compressor made the source.
    } else if (name != "config.json" && std::ranges::count(kOlderConfigs, name) == 0) {
      if (name.starts_with("tokenizer")) {
        ABSL_RETURN_IF_ERROR(ReadSmallFile(folder / name).status());
      }
      result.copied.push_back(name);
    }
  }
  return result;
}

std::string NamesText(const std::vector<std::string>& names) {
  constexpr size_t kMaxListed = 20;
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kMaxListed); ++i) {
    absl::StrAppend(&text, i > 0 ? ", " : "", Quoted(names[i]));
  }
  if (names.size() > kMaxListed)
    absl::StrAppend(&text, " and ", names.size() - kMaxListed, " more");
  return text;
}

}  // namespace quantd::checkpoint
