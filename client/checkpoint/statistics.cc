#include "client/checkpoint/statistics.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/checkpoint/digest.h"
#include "client/checkpoint/names.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

constexpr std::string_view kOriginKeyPrefix = "origin.";

// The file has the names of transformers' modules, which are not always those on disk.
std::string Canonical(const std::string& layer, const Architecture& architecture) {
  return absl::StrReplaceAll(absl::StrCat(".", architecture.ModuleName(layer), "."),
                             {{".block_sparse_moe.", ".mlp."},
                              {".w1.", ".gate_proj."},
                              {".w2.", ".down_proj."},
                              {".w3.", ".up_proj."}});
}

// Either side may lack the first name of an architecture that is not known.
std::string WithoutBase(const std::string& canonical) {
  return canonical.substr(canonical.find('.', 1));
}

}  // namespace

bool HasOutliers(float largest, float typical) {
  constexpr float kMostRatio = 4;  // A typical token then loses two of its eight bits.
  return largest > kMostRatio * typical;
}

absl::StatusOr<Statistics> Statistics::Open(const std::string& path, const Checkpoint& source) {
  const Architecture& architecture = source.architecture();
  Statistics self;
  self.architecture_ = &architecture;
  self.path_ = path;
  ABSL_ASSIGN_OR_RETURN(self.reader_, SafetensorsReader::Open(path));
  SafetensorsMetadata metadata = self.reader_.metadata();
  if (metadata["format"] != "quantd-stats" || metadata["version"] != "1") {
    return InvalidArgument("--stats is ", Quoted(path),
                           ", which holds no statistics of version 1; ",
                           "`python -m quantd.calibrate MODEL TEXT FILE` writes them");
  }
  for (const auto& [name, entry] : self.reader_.entries()) {
    const std::string layer(SplitName(name).first);
    self.layers_[Canonical(layer, architecture)] = layer;
  }
  for (const auto& [key, layer] : std::map(self.layers_)) {
    self.layers_.emplace(WithoutBase(key), layer);
  }
  ABSL_RETURN_IF_ERROR(self.ReadOrigins(source));
  return self;
}

absl::Status Statistics::ReadOrigins(const Checkpoint& source) {
  for (const auto& [key, value] : reader_.metadata()) {
    if (!key.starts_with(kOriginKeyPrefix)) continue;
    const std::string tensor = key.substr(kOriginKeyPrefix.size());
    if (!source.entries().contains(tensor)) continue;  // A lone file may be a part of the model.
    ABSL_ASSIGN_OR_RETURN(const std::string digest, DigestOfStart(source, tensor));
    const std::pair<std::string, std::string> words =
        absl::StrSplit(value, absl::MaxSplits(' ', 1));
    if (words.first != digest) {
      return InvalidArgument("--stats is ", Quoted(path_), ", which is of another model: its ",
                             Quoted(tensor), " had other weights; gather them from this one");
    }
    origins_[tensor] = words.second;
  }
  return absl::OkStatus();
}

std::string Statistics::NameOf(const Matrix& matrix, std::string_view part) const {
  if (const auto found = origins_.find(matrix.tensor); found != origins_.end()) {
    return TensorName(absl::StrReplaceAll(found->second, {{"*", absl::StrCat(matrix.expert)}}),
                      part);
  }
  const std::string canonical = Canonical(matrix.layer, *architecture_);
  auto found = layers_.find(canonical);
  if (found == layers_.end()) found = layers_.find(WithoutBase(canonical));
  return TensorName(found == layers_.end() ? matrix.layer : found->second, part);
}

bool Statistics::Skips(const Matrix& matrix) const {
  return !origins_.empty() && !origins_.contains(matrix.tensor);
}

absl::Status Statistics::Check(const Matrix& matrix, bool needs_hessian) const {
  const std::string& layer = matrix.layer;
  const int64_t k = matrix.k;
  const SafetensorsEntries& entries = reader_.entries();
  const auto hessian = entries.find(NameOf(matrix, "hessian"));
  if (hessian != entries.end() && hessian->second.shape != Shape{k, k}) {
    return InvalidArgument(Quoted(hessian->first), " in ", Quoted(path_), " is ",
                           ShapeText(hessian->second.shape), ", but the layer has ", k,
                           " inputs; gather statistics from this model");
  }
  const auto absmax = entries.find(NameOf(matrix, "input_absmax"));
  if (absmax == entries.end() || absmax->second.type != "F32") {
    return InvalidArgument(Quoted(path_), " has no statistics for ", Quoted(layer),
                           "; gather them from this model, or --exclude the layer");
  }
  if (!needs_hessian || hessian != entries.end()) return absl::OkStatus();
  return InvalidArgument(Quoted(path_), " has no hessian for ", Quoted(layer),
                         ", which gptq needs; gather statistics without --no-hessians");
}

absl::StatusOr<Tensor> Statistics::Hessian(const Matrix& matrix) const {
  return reader_.Read(NameOf(matrix, "hessian"));
}

absl::StatusOr<float> Statistics::ReadFloat(const std::string& name) const {
  ABSL_ASSIGN_OR_RETURN(const Tensor value, reader_.ReadPart(name, 0, {1}));
  return value.FloatAt(0);
}

absl::StatusOr<float> Statistics::InputAbsmax(const Matrix& matrix) const {
  return ReadFloat(NameOf(matrix, "input_absmax"));
}

bool Statistics::HasOutliers(const Matrix& matrix) const {
  const auto entry = reader_.entries().find(NameOf(matrix, "input_typical"));
  if (entry == reader_.entries().end() || entry->second.type != "F32") return false;
  const absl::StatusOr<float> typical = ReadFloat(entry->first);
  return typical.ok() && checkpoint::HasOutliers(InputAbsmax(matrix).value_or(0), *typical);
}

}  // namespace quantd::checkpoint
