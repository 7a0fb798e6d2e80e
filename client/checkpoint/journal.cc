#include "client/checkpoint/journal.h"

#include <nlohmann/json.hpp>
#include <system_error>

#include "client/checkpoint/destination.h"
#include "client/checkpoint/digest.h"
#include "client/checkpoint/json.h"
#include "formats/safetensors.h"
#include "formats/status.h"
#include "formats/validate.h"

namespace quantd::checkpoint {
namespace {

// Calls visit(name, value) for all that is no tensor and always there.
template <typename R, typename Visit>
void VisitFacts(R& rounded, const Visit& visit) {
  auto& scheme = rounded.matrix.scheme;
  visit("preset", scheme.preset);
  visit("group_size", scheme.group_size);
  visit("symmetric", scheme.symmetric);
  visit("sparsity", scheme.sparsity);
  visit("block_size", scheme.block_size);
  visit("n", rounded.matrix.n);
  visit("k", rounded.matrix.k);
  visit("relative_rms_error", rounded.loss.relative_rms_error);
  visit("max_abs_error", rounded.loss.max_abs_error);
  visit("dropped_nonzeros", rounded.loss.dropped_nonzeros);
  visit("notes", rounded.notes);
}

constexpr std::pair<const char*, std::optional<TensorScale> Quantized::*> kScales[] = {
    {"tensor_scale", &Quantized::tensor_scale}, {"input_scale", &Quantized::input_scale}};

absl::StatusOr<Rounded> ReadRounded(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const SafetensorsReader reader, SafetensorsReader::Open(path));
  Rounded rounded;
  try {
    const Json facts = Json::parse(SafetensorsMetadata(reader.metadata())["facts"]);
    VisitFacts(rounded, [&](const char* name, auto& value) { facts.at(name).get_to(value); });
    for (const auto& [name, member] : kScales) {
      if (facts.contains(name)) rounded.matrix.*member = {facts[name].at(0), facts[name].at(1)};
    }
    if (facts.contains("output_error")) rounded.output_error = facts["output_error"].get<double>();
  } catch (const Json::exception& error) {
    return absl::DataLossError(error.what());
  }
  ABSL_ASSIGN_OR_RETURN(rounded.matrix.codes, reader.Read("codes"));
  for (const QuantizedField& field : kOptionalTensors) {
    if (!reader.entries().contains(field.name)) continue;
    ABSL_ASSIGN_OR_RETURN(rounded.matrix.*field.member, reader.Read(field.name));
  }
  ABSL_RETURN_IF_ERROR(Validate(rounded.matrix));
  return rounded;
}

}  // namespace

Journal::~Journal() {
  if (lock_.get() < 0) return;
  std::error_code is_not_empty;
  std::filesystem::remove(selected_, is_not_empty);
  std::filesystem::remove(root_, is_not_empty);
}

absl::Status Journal::Open(const std::string& target, bool durable) {
  durable_ = durable;
  root_ = HiddenBeside(Target{.path = target, .is_folder = true}.Place(), "progress");
  ABSL_ASSIGN_OR_RETURN(lock_, LockHidden(root_, target));
  return absl::OkStatus();
}

absl::Status Journal::Select(std::string_view settings) {
  selected_ = root_ / Digest(settings);
  std::error_code error;
  std::filesystem::create_directory(selected_, error);
  return absl::ErrnoToStatus(error.value(), "cannot create " + Quoted(selected_.string()));
}

std::string Journal::PathOf(const std::string& layer) const {
  return selected_ / (Digest(layer) + ".safetensors");
}

bool Journal::Has(const std::string& layer) const {
  return SafetensorsReader::Open(PathOf(layer)).ok();
}

absl::StatusOr<Rounded> Journal::Get(const std::string& layer) const {
  absl::StatusOr<Rounded> rounded = ReadRounded(PathOf(layer));
  if (rounded.ok()) return rounded;
  return absl::DataLossError(absl::StrCat(Quoted(PathOf(layer)), " is damaged (",
                                          rounded.status().message(),
                                          "); delete it, and run the command again"));
}

absl::Status Journal::Put(const std::string& layer, const Rounded& rounded) const {
  Json facts;
  VisitFacts(rounded, [&](const char* name, const auto& value) { facts[name] = value; });
  for (const auto& [name, member] : kScales) {
    if (const auto& scale = rounded.matrix.*member) facts[name] = {scale->value, scale->divides};
  }
  if (rounded.output_error) facts["output_error"] = *rounded.output_error;
  ABSL_ASSIGN_OR_RETURN(SafetensorsWriter writer,
                        SafetensorsWriter::Create(PathOf(layer), {{"facts", facts.dump()}}));
  ABSL_RETURN_IF_ERROR(writer.Add("codes", rounded.matrix.codes));
  for (const QuantizedField& field : kOptionalTensors) {
    if (const auto& tensor = rounded.matrix.*field.member) {
      ABSL_RETURN_IF_ERROR(writer.Add(field.name, *tensor));
    }
  }
  return writer.Commit(durable_);
}

void Journal::Remove() const {
  std::error_code error;
  if (lock_.get() >= 0) std::filesystem::remove_all(root_, error);
}

}  // namespace quantd::checkpoint
