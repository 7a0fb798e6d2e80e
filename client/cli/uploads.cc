#include "client/cli/uploads.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "client/checkpoint/names.h"
#include "formats/experts.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::ExpertMatrix;
using checkpoint::Matrix;
using checkpoint::StoredLayer;
using checkpoint::TensorName;

// Of a layer named EXPERTS.7.PART.
ExpertMatrix AsExpert(const std::string& layer, int64_t n, int64_t k) {
  const auto [parent, part] = checkpoint::SplitName(layer);
  ExpertMatrix matrix{.part = std::string(part), .n = n, .k = k};
  if (absl::SimpleAtoi(checkpoint::SplitName(parent).second, &matrix.expert)) {
    matrix.experts = checkpoint::ExpertsOf(layer);
  }
  return matrix;
}

Upload UploadOf(const Checkpoint& source, const Matrix& matrix) {
  const bool is_stacked = source.entries().at(matrix.tensor).shape.size() == 3;
  return {.name = matrix.layer.empty() ? matrix.tensor : matrix.layer,
          .tensors = {matrix.tensor},
          .bias = is_stacked ? matrix.tensor + "_bias" : TensorName(matrix.layer, "bias"),
          .expert = is_stacked ? matrix.expert : -1,
          .read_floats = [&source, matrix] { return source.ReadRows(matrix, 0, matrix.n); },
          .as_expert = AsExpert(matrix.layer, matrix.n, matrix.k)};
}

absl::StatusOr<std::vector<Upload>> FloatUploads(const Checkpoint& source,
                                                 const PutArguments& arguments) {
  const checkpoint::Architecture& architecture = source.architecture();
  const SafetensorsEntries& entries = source.entries();
  std::vector<std::string> names = arguments.tensors;
  if (names.empty()) {
    for (const auto& [name, entry] : entries) {
      if (ReasonToKeep(name, ListMatrices(entries, name, architecture), architecture).empty())
        names.push_back(name);
    }
    std::ranges::stable_sort(names, checkpoint::NaturalLess);
  }
  std::vector<Upload> uploads;
  for (const std::string& name : names) {
    if (!entries.contains(name)) {
      return absl::NotFoundError(
          absl::StrCat(Quoted(source.path()), " has no tensor ", Quoted(name)));
    }
    const std::vector<Matrix> matrices = ListMatrices(entries, name, architecture).matrices;
    for (const Matrix& matrix : matrices) {
      uploads.push_back(UploadOf(source, matrix));
    }
    if (!matrices.empty()) continue;
    // Named by the user, a tensor need not be a layer's. The daemon says if it is no matrix.
    uploads.push_back({.name = name, .tensors = {name}, .read_floats = [&source, name] {
                         return source.ReaderOf(name).Read(name);
                       }});
  }
  if (!uploads.empty()) return uploads;
  return InvalidArgument(Quoted(source.path()), " has no 2-D float *.weight of a linear layer; ",
                         "name the tensors to put, or leave out --scheme if it is quantized");
}

// Of one matrix of a layer that may hold all of a block's experts.
ExpertMatrix AsExpert(const Checkpoint& source, const StoredLayer& layer, int64_t expert) {
  if (layer.experts == 0) return AsExpert(layer.name, layer.form.n, layer.form.k);
  const std::optional<checkpoint::Stack> stack = source.architecture().FindStack(layer.float_name);
  if (!stack) return {};
  const std::string part = stack->parts.size() > 1 ? "gate_up_proj" : stack->parts[0];
  return {stack->experts, expert, part, layer.form.n, layer.form.k};
}

absl::StatusOr<std::vector<Upload>> StoredUploads(const Checkpoint& source,
                                                  const PutArguments& arguments,
                                                  std::vector<std::string>& notes) {
  ABSL_ASSIGN_OR_RETURN(const checkpoint::Contents contents, Recognize(source, arguments.from));
  if (contents.layers.empty()) {
    return InvalidArgument(Quoted(source.path()),
                           " has no quantized layer; add --scheme, such as w4a16, to quantize it");
  }
  notes = contents.notes;
  if (arguments.tensors.empty()) {
    ABSL_RETURN_IF_ERROR(contents.complete);
  }
  std::vector<StoredLayer> layers;
  for (const std::string& name : arguments.tensors) {
    const auto found = std::ranges::find_if(contents.layers, [&](const StoredLayer& layer) {
      return name == layer.name || name == layer.codes || name == TensorName(layer.name, "weight");
    });
    if (found == contents.layers.end()) {
      return absl::NotFoundError(absl::StrCat(Quoted(source.path()), " has no quantized layer ",
                                              Quoted(name), "; `quantctl inspect` lists them"));
    }
    layers.push_back(*found);
  }
  // Experts that quantd has split left their biases in a stack.
  std::map<std::string, std::string> stacked_biases;
  for (const checkpoint::Stack& stack : RecordedStacks(source)) {
    if (stack.parts.size() > 1 && !arguments.join_experts) continue;
    for (const std::string& part : stack.parts) {
      stacked_biases[TensorName(stack.experts, part)] = stack.tensor + "_bias";
    }
  }
  std::vector<Upload> uploads;
  for (const StoredLayer& layer : layers.empty() ? contents.layers : layers) {
    ABSL_RETURN_IF_ERROR(CheckNoDivisors(layer));
    const auto shared = std::make_shared<StoredLayer>(layer);
    // An expert whose zero points are all neutral keeps them, so that all experts have one scheme.
    if (arguments.join_experts && !layer.form.scheme.symmetric &&
        !AsExpert(source, layer, 0).experts.empty()) {
      shared->options.scheme.symmetric = false;
    }
    for (int64_t expert = 0; expert < layer.matrix_count(); ++expert) {
      const bool is_stacked = layer.experts > 0;
      uploads.push_back(
          {.name = layer.MatrixName(expert),
           .bias = is_stacked ? layer.name + "_bias" : TensorName(layer.name, "bias"),
           .expert = is_stacked ? expert : -1,
           .read_stored = [&source, shared, expert] { return ReadMatrix(source, *shared, expert); },
           .as_expert = AsExpert(source, layer, expert)});
      uploads.back().as_expert.stored = shared.get();
      for (const auto& [part, tensor] : layer.tensors) uploads.back().tensors.push_back(tensor);
    }
    const auto [parent, own] = checkpoint::SplitName(layer.name);
    const auto [experts, number] = checkpoint::SplitName(parent);
    if (const auto found = stacked_biases.find(TensorName(experts, own));
        found != stacked_biases.end() && absl::SimpleAtoi(number, &uploads.back().expert)) {
      uploads.back().bias = found->second;
    }
  }
  return uploads;
}

absl::Status JoinExperts(const Checkpoint& source, std::vector<Upload>& uploads,
                         std::vector<std::string>& notes) {
  std::vector<ExpertMatrix> matrices;
  for (const Upload& upload : uploads) {
    matrices.push_back(upload.as_expert);
    matrices.back().has_bias = source.entries().contains(upload.bias);
  }
  ABSL_ASSIGN_OR_RETURN(const checkpoint::Joining joining, PlanJoining(source, matrices));
  notes.insert(notes.end(), joining.notes.begin(), joining.notes.end());
  std::vector<bool> is_joined(uploads.size());
  std::vector<Upload> joined;
  for (const checkpoint::Projection& projection : joining.projections) {
    Upload whole{.name = TensorName(projection.experts, projection.part), .projection = projection};
    std::set<std::string> tensors;
    for (const std::vector<size_t>& own : projection.members) {
      std::vector<Upload>& members = whole.members.emplace_back();
      for (const size_t i : own) {
        is_joined[i] = true;
        members.push_back(std::move(uploads[i]));
        tensors.insert(members.back().tensors.begin(), members.back().tensors.end());
        if (matrices[i].has_bias) tensors.insert(members.back().bias);
      }
    }
    whole.tensors.assign(tensors.begin(), tensors.end());
    joined.push_back(std::move(whole));
  }
  for (size_t i = 0; i < uploads.size(); ++i) {
    if (is_joined[i]) continue;
    Upload& apart = joined.emplace_back(std::move(uploads[i]));
    // A stack's bias for the gate and the up projection together is that of neither.
    if (!matrices[i].has_bias || apart.expert < 0) continue;
    const Shape& shape = source.entries().at(apart.bias).shape;
    if (shape.size() == 2 && shape[1] == 2 * matrices[i].n) apart.bias.clear();
  }
  std::ranges::stable_sort(joined, checkpoint::NaturalLess, &Upload::name);
  uploads = std::move(joined);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Tensor>> ReadBias(const Checkpoint* source, const Upload& upload) {
  if (source == nullptr || !source->entries().contains(upload.bias)) return std::nullopt;
  const Shape& shape = source->entries().at(upload.bias).shape;
  const SafetensorsReader& reader = source->ReaderOf(upload.bias);
  if (upload.expert < 0 || shape.size() != 2 || upload.expert >= shape[0]) {
    return reader.Read(upload.bias);
  }
  return reader.ReadPart(upload.bias, upload.expert * shape[1], {shape[1]});
}

// [experts, n]
absl::StatusOr<std::optional<Tensor>> ReadBiases(const Checkpoint& source, const Upload& whole) {
  std::vector<Tensor> rows;
  for (const std::vector<Upload>& members : whole.members) {
    std::vector<Tensor> own;
    for (const Upload& member : members) {
      ABSL_ASSIGN_OR_RETURN(const std::optional<Tensor> bias, ReadBias(&source, member));
      if (!bias) return std::nullopt;
      // A stack's row may be for the gate and the up projection together.
      if (own.empty() || member.bias != members[0].bias) own.push_back(*bias);
    }
    ABSL_ASSIGN_OR_RETURN(rows.emplace_back(), JoinRows(whole.projection, own));
    if (rows.back().Describe() != rows.front().Describe()) {
      return InvalidArgument(Quoted(members[0].bias), " is unlike the first expert's bias");
    }
  }
  return StackEntries(rows);
}

absl::Status QuantizeExperts(const client::Client& client, const Upload& whole,
                             const client::QuantizeOptions& options,
                             std::vector<Quantized>& experts, client::PutReply& reply) {
  for (const std::vector<Upload>& members : whole.members) {
    std::vector<Tensor> parts;
    for (const Upload& member : members) {
      ABSL_ASSIGN_OR_RETURN(parts.emplace_back(), member.read_floats());
    }
    ABSL_ASSIGN_OR_RETURN(const Tensor rows, JoinRows(whole.projection, parts));
    ABSL_ASSIGN_OR_RETURN(const client::QuantizeReply own, client.Quantize({rows}, options));
    experts.push_back(own.matrices[0]);
    if (reply.losses.empty() ||
        own.losses[0].relative_rms_error > reply.losses[0].relative_rms_error) {
      reply.losses = own.losses;
      reply.notes = own.notes;
    }
  }
  return absl::OkStatus();
}

absl::Status ReadExperts(const Upload& whole, std::vector<Quantized>& experts,
                         client::PutReply& reply) {
  bool differed = false;
  for (const std::vector<Upload>& members : whole.members) {
    std::vector<Quantized> parts;
    for (const Upload& member : members) {
      ABSL_ASSIGN_OR_RETURN(const Unpacked unpacked, member.read_stored());
      parts.push_back(unpacked.matrix);
      reply.notes = unpacked.notes;
    }
    differed |= ShareInputScale(parts);
    ABSL_ASSIGN_OR_RETURN(experts.emplace_back(), JoinRows(whole.projection, std::move(parts)));
  }
  if (ShareInputScale(experts) || differed) {
    reply.notes.emplace_back("its experts share the largest of their input scales");
  }
  return absl::OkStatus();
}

absl::StatusOr<client::PutReply> SendJoined(const client::Client& client, const Checkpoint& source,
                                            const Upload& whole,
                                            const client::QuantizeOptions& quantize,
                                            client::WeightOptions options) {
  ABSL_ASSIGN_OR_RETURN(options.bias, ReadBiases(source, whole));
  std::vector<Quantized> experts;
  client::PutReply reply;
  ABSL_RETURN_IF_ERROR(whole.members[0][0].read_floats
                           ? QuantizeExperts(client, whole, quantize, experts, reply)
                           : ReadExperts(whole, experts, reply));
  // The daemon joins blocks that have an axis of experts along that.
  for (Quantized& expert : experts) {
    ABSL_ASSIGN_OR_RETURN(expert, StackExperts({&expert, 1}));
  }
  ABSL_ASSIGN_OR_RETURN(const client::PutReply made, client.Put(experts, options));
  reply.weight = made.weight;
  return reply;
}

}  // namespace

absl::StatusOr<client::PutReply> Send(const client::Client& client, const Checkpoint* source,
                                      const Upload& upload, const client::QuantizeOptions& quantize,
                                      client::WeightOptions options) {
  if (!upload.members.empty()) return SendJoined(client, *source, upload, quantize, options);
  ABSL_ASSIGN_OR_RETURN(options.bias, ReadBias(source, upload));
  if (upload.read_floats) {
    ABSL_ASSIGN_OR_RETURN(const Tensor rows, upload.read_floats());
    return client.QuantizeAndPut({rows}, quantize, options);
  }
  ABSL_ASSIGN_OR_RETURN(const Unpacked unpacked, upload.read_stored());
  ABSL_ASSIGN_OR_RETURN(client::PutReply reply, client.Put({unpacked.matrix}, options));
  reply.notes = unpacked.notes;
  return reply;
}

absl::StatusOr<std::vector<Upload>> UploadsOf(const Checkpoint& source,
                                              const PutArguments& arguments,
                                              std::vector<std::string>& notes) {
  ABSL_ASSIGN_OR_RETURN(std::vector<Upload> uploads, arguments.options.scheme.name.empty()
                                                         ? StoredUploads(source, arguments, notes)
                                                         : FloatUploads(source, arguments));
  const auto is_expert = [](const Upload& upload) { return !upload.as_expert.experts.empty(); };
  if (arguments.join_experts) {
    ABSL_RETURN_IF_ERROR(JoinExperts(source, uploads, notes));
  } else if (arguments.tensors.empty() && std::ranges::any_of(uploads, is_expert)) {
    notes.emplace_back(
        "each expert has weights of its own; --join-experts makes the two for a block that Moe "
        "takes");
  }
  return uploads;
}

}  // namespace quantd::cli
