#include "server/store/weight_file.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/presets.h"
#include "formats/safetensors.h"
#include "formats/safetensors/file.h"
#include "formats/safetensors/header.h"
#include "formats/status.h"
#include "formats/validate.h"

namespace quantd::store {
namespace {

constexpr char kVersionKey[] = "quantd_format_version";
constexpr char kHeaderSumKey[] = "header_crc32c";
constexpr char kTensorSumKey[] = "tensors_crc32c";

using NamedTensors = std::map<std::string, Tensor>;

NamedTensors ByName(const WeightTensors& weight) {
  NamedTensors tensors = {{"codes", weight.matrix.codes}};
  for (const QuantizedField& field : kOptionalTensors) {
    if (const auto& tensor = weight.matrix.*field.member) tensors[field.name] = *tensor;
  }
  if (weight.bias) tensors["bias"] = *weight.bias;
  return tensors;
}

std::string SumText(absl::crc32c_t sum) { return absl::StrFormat("%08x", uint32_t{sum}); }

std::string TensorSum(const NamedTensors& tensors) {
  absl::crc32c_t sum{0};
  for (const auto& [name, tensor] : tensors) {
    sum = absl::ExtendCrc32c(sum, {tensor.data<char>(), tensor.bytes().size()});
  }
  return SumText(sum);
}

// Over the header's meaning and not its bytes, so that any safetensors tool may rewrite the file.
std::string HeaderSum(const SafetensorsMetadata& metadata, const SafetensorsEntries& entries) {
  std::string text;
  for (const auto& [key, value] : metadata) {
    if (key != kHeaderSumKey) absl::StrAppend(&text, key, "=", value, "\n");
  }
  for (const auto& [name, entry] : entries) {
    absl::StrAppend(&text, name, "=", entry.type, ":", absl::StrJoin(entry.shape, ","), "\n");
  }
  return SumText(absl::ComputeCrc32c(text));
}

void PutScale(SafetensorsMetadata& metadata, const std::string& key,
              const std::optional<TensorScale>& scale) {
  if (!scale) return;
  metadata[key] = absl::StrFormat("%.9g", scale->value);
  metadata[key + "_divides"] = scale->divides ? "1" : "0";
}

SafetensorsMetadata Metadata(const WeightInfo& info, const Quantized& matrix) {
  const std::chrono::nanoseconds time = info.create_time.time_since_epoch();
  const auto loss_text = [](std::string* text, const QuantizeLoss& loss) {
    absl::StrAppendFormat(text, "%.17g,%.17g,%d,%.17g", loss.relative_rms_error, loss.max_abs_error,
                          loss.dropped_nonzeros, loss.source_norm);
  };
  SafetensorsMetadata metadata = {
      {kVersionKey, matrix.experts > 0 || matrix.scheme.input_group_size != 0 ? "2" : "1"},
      {"id", info.id},
      {"name", info.name},
      {"request_id", info.request_id},
      {"create_time_ns", absl::StrCat(time.count())},
      {"replicas", absl::StrCat(info.replicas)},
      {"losses", absl::StrJoin(info.losses, ";", loss_text)},
      {"scheme", std::string(Name(matrix.scheme.preset))},
      {"group_size", absl::StrCat(matrix.scheme.group_size)},
      {"symmetric", matrix.scheme.symmetric ? "1" : "0"},
      {"sparsity", std::string(Name(matrix.scheme.sparsity))},
      {"block_size", absl::StrCat(matrix.scheme.block_size)},
      {"n", absl::StrCat(matrix.n)},
      {"k", absl::StrCat(matrix.k)},
  };
  if (matrix.experts > 0) metadata["experts"] = absl::StrCat(matrix.experts);
  if (const int size = matrix.scheme.input_group_size; size != 0) {
    metadata["input_group_size"] = absl::StrCat(size);
  }
  if (info.replaces) metadata["replaces"] = *info.replaces;
  if (!info.owner.empty()) metadata["owner"] = info.owner;
  PutScale(metadata, "tensor_scale", matrix.tensor_scale);
  PutScale(metadata, "input_scale", matrix.input_scale);
  return metadata;
}

template <typename... Parts>
absl::Status Corrupt(const std::string& path, const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(Quoted(path), " is corrupt: ", parts...));
}

// A matrix that fails validation here means that the file is corrupt.
absl::Status AsDamage(const absl::Status& status) {
  if (!absl::IsInvalidArgument(status)) return status;
  return absl::DataLossError(absl::StripSuffix(status.message(), "; download or copy it again"));
}

// An open weight file whose version and header have been checked.
class WeightFile {
 public:
  static absl::StatusOr<WeightFile> Open(const std::string& path) {
    absl::StatusOr<SafetensorsReader> reader = SafetensorsReader::Open(path);
    ABSL_RETURN_IF_ERROR(AsDamage(reader.status()));
    WeightFile file(path, *std::move(reader));
    // First, since a later version may compute its checksums differently.
    ABSL_ASSIGN_OR_RETURN(const auto version, file.Number<uint32_t>(kVersionKey));
    if (version > kFormatVersion) {
      return absl::UnimplementedError(absl::StrCat(Quoted(path), " has format version ", version,
                                                   ", but this daemon reads up to ",
                                                   kFormatVersion));
    }
    if (file.Text(kHeaderSumKey) != HeaderSum(file.reader_.metadata(), file.reader_.entries())) {
      return Corrupt(path, "its header does not match its checksum");
    }
    return file;
  }

  absl::StatusOr<WeightInfo> Info() const {
    WeightInfo info{.id = Text("id"),
                    .name = Text("name"),
                    .request_id = Text("request_id"),
                    .has_bias = reader_.entries().contains("bias"),
                    .owner = Text("owner")};
    ABSL_ASSIGN_OR_RETURN(const auto time, Number<int64_t>("create_time_ns"));
    info.create_time += std::chrono::nanoseconds(time);
    ABSL_ASSIGN_OR_RETURN(info.scheme, ReadScheme());
    ABSL_ASSIGN_OR_RETURN(info.experts, NumberOrZero("experts"));
    ABSL_ASSIGN_OR_RETURN(info.n, Number<int64_t>("n"));
    ABSL_ASSIGN_OR_RETURN(info.k, Number<int64_t>("k"));
    ABSL_ASSIGN_OR_RETURN(info.replicas, Number<uint32_t>("replicas"));
    ABSL_ASSIGN_OR_RETURN(info.losses, ReadLosses());
    if (reader_.metadata().contains("replaces")) info.replaces = Text("replaces");
    for (const auto& [name, entry] : reader_.entries()) info.size_bytes += entry.size_bytes;
    return info;
  }

  absl::StatusOr<WeightTensors> Tensors() const {
    ABSL_ASSIGN_OR_RETURN(const WeightInfo info, Info());
    WeightTensors weight{
        .matrix = {.scheme = info.scheme, .n = info.n, .k = info.k, .experts = info.experts}};
    ABSL_ASSIGN_OR_RETURN(weight.matrix.tensor_scale, ReadScale("tensor_scale"));
    ABSL_ASSIGN_OR_RETURN(weight.matrix.input_scale, ReadScale("input_scale"));
    ABSL_ASSIGN_OR_RETURN(const std::optional<Tensor> codes, ReadTensor("codes"));
    weight.matrix.codes = codes.value_or(Tensor());
    for (const QuantizedField& field : kOptionalTensors) {
      ABSL_ASSIGN_OR_RETURN(weight.matrix.*field.member, ReadTensor(field.name));
    }
    ABSL_ASSIGN_OR_RETURN(weight.bias, ReadTensor("bias"));
    if (Text(kTensorSumKey) != TensorSum(ByName(weight))) {
      return Corrupt(path_, "its tensors do not match their checksum");
    }
    // The checksum only detects accidents, since whoever can write the file can also rewrite it.
    if (const absl::Status valid = Validate(weight.matrix); !valid.ok()) {
      return Corrupt(path_, valid.message());
    }
    return weight;
  }

 private:
  WeightFile(std::string path, SafetensorsReader reader)
      : path_(std::move(path)), reader_(std::move(reader)) {}

  // Empty if there is none.
  std::string Text(const std::string& key) const {
    const auto found = reader_.metadata().find(key);
    return found == reader_.metadata().end() ? "" : found->second;
  }

  template <typename T>
  absl::StatusOr<T> Parse(std::string_view key, std::string_view text) const {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && end == text.data() + text.size()) return value;
    return Corrupt(path_, key, " is ", Quoted(text));
  }

  template <typename T>
  absl::StatusOr<T> Number(const std::string& key) const {
    return Parse<T>(key, Text(key));
  }

  absl::StatusOr<int> NumberOrZero(const std::string& key) const {
    return reader_.metadata().contains(key) ? Number<int>(key) : 0;
  }

  absl::Status Unknown(const std::string& key) const {
    return absl::UnimplementedError(absl::StrCat(Quoted(path_), " has the ", key, " ",
                                                 Quoted(Text(key)), ", which this daemon lacks"));
  }

  absl::StatusOr<Scheme> ReadScheme() const {
    const absl::StatusOr<Preset> preset = ParsePreset(Text("scheme"));
    if (!preset.ok()) return Unknown("scheme");
    Scheme scheme{.preset = *preset, .symmetric = Text("symmetric") == "1"};
    ABSL_ASSIGN_OR_RETURN(scheme.group_size, Number<int>("group_size"));
    ABSL_ASSIGN_OR_RETURN(scheme.block_size, Number<int>("block_size"));
    ABSL_ASSIGN_OR_RETURN(scheme.input_group_size, NumberOrZero("input_group_size"));
    for (const Sparsity sparsity : {Sparsity::kDense, Sparsity::kTwoOfFour, Sparsity::kBlock}) {
      scheme.sparsity = sparsity;
      if (Name(sparsity) == Text("sparsity")) return scheme;
    }
    return Unknown("sparsity");
  }

  absl::StatusOr<std::vector<QuantizeLoss>> ReadLosses() const {
    std::vector<QuantizeLoss> losses;
    for (const std::string_view text : absl::StrSplit(Text("losses"), ';', absl::SkipEmpty())) {
      const std::vector<std::string_view> parts = absl::StrSplit(text, ',');
      if (parts.size() != 4) return Corrupt(path_, "losses holds ", Quoted(text));
      QuantizeLoss& loss = losses.emplace_back();
      ABSL_ASSIGN_OR_RETURN(loss.relative_rms_error, Parse<double>("losses", parts[0]));
      ABSL_ASSIGN_OR_RETURN(loss.max_abs_error, Parse<double>("losses", parts[1]));
      ABSL_ASSIGN_OR_RETURN(loss.dropped_nonzeros, Parse<int64_t>("losses", parts[2]));
      ABSL_ASSIGN_OR_RETURN(loss.source_norm, Parse<double>("losses", parts[3]));
    }
    return losses;
  }

  absl::StatusOr<std::optional<TensorScale>> ReadScale(const std::string& key) const {
    if (!reader_.metadata().contains(key)) return std::nullopt;
    ABSL_ASSIGN_OR_RETURN(const auto value, Number<float>(key));
    return TensorScale{value, Text(key + "_divides") == "1"};
  }

  absl::StatusOr<std::optional<Tensor>> ReadTensor(std::string_view name) const {
    if (!reader_.entries().contains(name)) return std::nullopt;
    absl::StatusOr<Tensor> tensor = reader_.Read(name);
    ABSL_RETURN_IF_ERROR(AsDamage(tensor.status()));
    return *std::move(tensor);
  }

  std::string path_;
  SafetensorsReader reader_;
};

}  // namespace

// SafetensorsWriter would spool tensors that are in memory already, and so write them twice.
absl::Status WriteWeightFile(const std::string& path, const WeightInfo& info,
                             const WeightTensors& tensors) {
  const NamedTensors named = ByName(tensors);
  std::vector<std::pair<std::string, Tensor>> widest_first(named.begin(), named.end());
  std::ranges::stable_sort(widest_first, std::greater(),
                           [](const auto& part) { return SizeOf(part.second.dtype()); });
  SafetensorsHeader header{.metadata = Metadata(info, tensors.matrix)};
  int64_t offset = 0;
  for (const auto& [name, tensor] : widest_first) {
    header.entries[name] = {std::string(SafetensorsTypeName(tensor.dtype())), tensor.shape(),
                            offset, tensor.size_bytes()};
    offset += tensor.size_bytes();
  }
  header.metadata[kTensorSumKey] = TensorSum(named);
  header.metadata[kHeaderSumKey] = HeaderSum(header.metadata, header.entries);
  ABSL_ASSIGN_OR_RETURN(const std::string text, FormatSafetensorsHeader(header));

  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, File::CreateBeside(path));
  const uint64_t length = text.size();
  ABSL_RETURN_IF_ERROR(file->Append(std::as_bytes(std::span(&length, 1))));
  ABSL_RETURN_IF_ERROR(file->Append(std::as_bytes(std::span(text))));
  for (const auto& [name, tensor] : widest_first) {
    ABSL_RETURN_IF_ERROR(file->Append(tensor.bytes()));
  }
  return file->Publish();
}

absl::StatusOr<WeightInfo> ReadWeightInfo(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const WeightFile file, WeightFile::Open(path));
  return file.Info();
}

absl::StatusOr<WeightTensors> ReadWeightTensors(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const WeightFile file, WeightFile::Open(path));
  return file.Tensors();
}

}  // namespace quantd::store
