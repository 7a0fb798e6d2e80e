#include "client/checkpoint/statistics.h"

#include "absl/strings/str_replace.h"
#include "client/checkpoint/names.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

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

absl::StatusOr<Statistics> Statistics::Open(const std::string& path,
                                            const Architecture& architecture) {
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
  return self;
}

std::string Statistics::NameOf(const std::string& layer, std::string_view part) const {
  auto found = layers_.find(Canonical(layer, *architecture_));
  if (found == layers_.end()) found = layers_.find(WithoutBase(Canonical(layer, *architecture_)));
  return TensorName(found == layers_.end() ? layer : found->second, part);
}

absl::Status Statistics::Check(const std::string& layer, int64_t k, bool needs_hessian) const {
  const SafetensorsEntries& entries = reader_.entries();
  const auto hessian = entries.find(NameOf(layer, "hessian"));
  if (hessian != entries.end() && hessian->second.shape != Shape{k, k}) {
    return InvalidArgument(Quoted(hessian->first), " in ", Quoted(path_), " is ",
                           ShapeText(hessian->second.shape), ", but the layer has ", k,
                           " inputs; gather statistics from this model");
  }
  const auto absmax = entries.find(NameOf(layer, "input_absmax"));
  if (absmax == entries.end() || absmax->second.type != "F32") {
    return InvalidArgument(Quoted(path_), " has no statistics for ", Quoted(layer),
                           "; gather them from this model, or --exclude the layer");
  }
  if (!needs_hessian || hessian != entries.end()) return absl::OkStatus();
  return InvalidArgument(Quoted(path_), " has no hessian for ", Quoted(layer),
                         ", which gptq needs; gather statistics without --no-hessians");
}

absl::StatusOr<Tensor> Statistics::Hessian(const std::string& layer) const {
  return reader_.Read(NameOf(layer, "hessian"));
}

absl::StatusOr<float> Statistics::InputAbsmax(const std::string& layer) const {
  ABSL_ASSIGN_OR_RETURN(const Tensor value,
                        reader_.ReadPart(NameOf(layer, "input_absmax"), 0, {1}));
  return value.FloatAt(0);
}

}  // namespace quantd::checkpoint
