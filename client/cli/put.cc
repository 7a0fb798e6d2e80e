#include <algorithm>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "client/checkpoint/names.h"
#include "client/cli/commands.h"
#include "client/cli/npy.h"
#include "client/cli/python.h"
#include "client/cli/table.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Json;
using checkpoint::Matrix;
using checkpoint::StoredLayer;
using checkpoint::TensorName;
using Reply = absl::StatusOr<client::PutReply>;

// A weight to make.
struct Upload {
  std::string name;
  std::string bias;                  // The tensor that holds it, if there is such a one,
  int64_t expert = -1;               // and its row there if it holds those of all experts.
  std::vector<std::string> tensors;  // Those that hold its weights.
  std::function<Reply(const client::WeightOptions&)> put;
};

Upload UploadOf(const client::Client& client, const Checkpoint& source, const Matrix& matrix,
                const client::QuantizeOptions& options) {
  const bool is_stacked = source.entries().at(matrix.tensor).shape.size() == 3;
  return {.name = matrix.layer.empty() ? matrix.tensor : matrix.layer,
          .bias = is_stacked ? matrix.tensor + "_bias" : TensorName(matrix.layer, "bias"),
          .expert = is_stacked ? matrix.expert : -1,
          .tensors = {matrix.tensor},
          .put = [&client, &source, matrix, &options](const auto& weight) -> Reply {
            ABSL_ASSIGN_OR_RETURN(const Tensor rows, source.ReadRows(matrix, 0, matrix.n));
            return client.QuantizeAndPut({rows}, options, weight);
          }};
}

absl::StatusOr<std::vector<Upload>> FloatUploads(const client::Client& client,
                                                 const Checkpoint& source,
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
      uploads.push_back(UploadOf(client, source, matrix, arguments.options));
    }
    if (!matrices.empty()) continue;
    // Named by the user, a tensor need not be a layer's. The daemon says if it is no matrix.
    uploads.push_back(
        {.name = name, .tensors = {name}, .put = [&, name](const auto& weight) -> Reply {
           ABSL_ASSIGN_OR_RETURN(const Tensor rows, source.ReaderOf(name).Read(name));
           return client.QuantizeAndPut({rows}, arguments.options, weight);
         }});
  }
  if (!uploads.empty()) return uploads;
  return InvalidArgument(Quoted(source.path()), " has no 2-D float *.weight of a linear layer; ",
                         "name the tensors to put, or leave out --scheme if it is quantized");
}

Reply PutStored(const client::Client& client, const Checkpoint& source, const StoredLayer& layer,
                int64_t expert, const client::WeightOptions& weight) {
  ABSL_ASSIGN_OR_RETURN(const Unpacked unpacked, ReadMatrix(source, layer, expert));
  ABSL_ASSIGN_OR_RETURN(client::PutReply reply, client.Put({unpacked.matrix}, weight));
  reply.notes = unpacked.notes;
  return reply;
}

absl::StatusOr<std::vector<Upload>> StoredUploads(const client::Client& client,
                                                  const Checkpoint& source,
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
    if (stack.parts.size() > 1) continue;
    stacked_biases[TensorName(stack.experts, stack.parts[0])] = stack.tensor + "_bias";
  }
  std::vector<Upload> uploads;
  for (const StoredLayer& layer : layers.empty() ? contents.layers : layers) {
    ABSL_RETURN_IF_ERROR(CheckNoDivisors(layer));
    for (int64_t expert = 0; expert < layer.matrix_count(); ++expert) {
      const bool is_stacked = layer.experts > 0;
      uploads.push_back({.name = layer.MatrixName(expert),
                         .bias = is_stacked ? layer.name + "_bias" : TensorName(layer.name, "bias"),
                         .expert = is_stacked ? expert : -1,
                         .put = [&client, &source, layer, expert](const auto& weight) {
                           return PutStored(client, source, layer, expert, weight);
                         }});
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

std::string WeightName(const Upload& upload, const PutArguments& arguments) {
  return arguments.prefix + arguments.name.value_or(upload.name);
}

using WeightsByName = std::map<std::string, client::Weight>;

// Those that the uploads must not replace. Fails if there are any, unless they are to be kept.
absl::StatusOr<WeightsByName> FindTaken(const client::Client& client,
                                        const std::vector<Upload>& uploads,
                                        const PutArguments& arguments) {
  WeightsByName named;
  if (arguments.force) return named;
  ABSL_ASSIGN_OR_RETURN(const std::vector<client::Weight> weights, client.List());
  for (const client::Weight& weight : weights) {
    if (!weight.name.empty()) named[weight.name] = weight;
  }
  std::vector<std::string> taken;
  for (const Upload& upload : uploads) {
    if (const std::string name = WeightName(upload, arguments); named.contains(name))
      taken.push_back(name);
  }
  if (taken.empty() || arguments.keep_existing) return named;
  std::ranges::sort(taken, checkpoint::NaturalLess);
  return absl::AlreadyExistsError(absl::StrCat(
      "the daemon has weights named ", checkpoint::NamesText(taken),
      " already; add --prefix, such as second/, to keep both, or --force to replace them"));
}

// Here and below, `source` is null for a .npy file.
Reply Send(const Checkpoint* source, const Upload& upload, const PutArguments& arguments) {
  client::WeightOptions options{.name = WeightName(upload, arguments)};
  if (!arguments.force) options.replaces = client::kFreeName;  // It may have been taken since.
  if (source != nullptr && !upload.bias.empty() && source->entries().contains(upload.bias)) {
    ABSL_ASSIGN_OR_RETURN(options.bias, source->ReaderOf(upload.bias).Read(upload.bias));
    if (upload.expert >= 0 && options.bias->rank() == 2 && upload.expert < options.bias->dim(0)) {
      options.bias = options.bias->Rows(upload.expert, 1).Reshaped({options.bias->dim(1)});
    }
  }
  return upload.put(options);
}

// Sets `is_kept` if a weight had the name already, or took it in the meantime.
Reply SendOrKeep(const client::Client& client, const Checkpoint* source, const Upload& upload,
                 const PutArguments& arguments, const WeightsByName& taken, bool& is_kept) {
  const std::string name = WeightName(upload, arguments);
  is_kept = taken.contains(name);
  if (is_kept) return client::PutReply{.weight = taken.at(name)};
  Reply reply = Send(source, upload, arguments);
  if (!arguments.keep_existing || !absl::IsFailedPrecondition(reply.status())) return reply;
  const absl::StatusOr<client::Weight> holder = client.Get(client::WeightRef::ByName(name));
  is_kept = holder.ok();
  return is_kept ? client::PutReply{.weight = *holder} : reply;
}

Json WeightJson(const Checkpoint* source, const Upload& upload, const client::PutReply& reply,
                bool is_kept) {
  Json json = {{"name", reply.weight.name}, {"id", reply.weight.id}, {"kept", is_kept}};
  if (!reply.losses.empty()) json["relative_rms_error"] = reply.losses[0].relative_rms_error;
  if (source == nullptr) return json;
  const checkpoint::Architecture& architecture = source->architecture();
  json.update({{"layer", upload.name},
               {"module", architecture.ModuleName(upload.name)},
               {"tensors", upload.tensors}});
  if (const auto pieces = architecture.ModuleNames(upload.name); pieces.size() > 1) {
    json["pieces"] = pieces;
  }
  if (source->entries().contains(upload.bias)) json["bias"] = upload.bias;
  // An expert's layer is EXPERTS.7.PART, or BLOCK.PART.7 if it was stored quantized in a stack.
  const auto [parent, last] = checkpoint::SplitName(upload.name);
  int64_t expert = 0;
  if (const std::string_view experts = checkpoint::ExpertsOf(upload.name);
      !experts.empty() && absl::SimpleAtoi(checkpoint::SplitName(parent).second, &expert)) {
    json.update({{"module", architecture.ModuleName(experts)}, {"expert", expert}, {"part", last}});
  } else if (upload.expert >= 0) {
    const auto [block, part] = checkpoint::SplitName(parent);
    const std::string experts =
        block.ends_with("experts") ? std::string(block) : TensorName(block, "experts");
    json.update(
        {{"module", architecture.ModuleName(experts)}, {"expert", upload.expert}, {"part", part}});
  }
  return json;
}

absl::Status SendAll(const client::Client& client, const Checkpoint* source,
                     const std::vector<Upload>& uploads, const PutArguments& arguments,
                     std::vector<std::string> notes) {
  if (arguments.name && uploads.size() > 1) {
    return InvalidArgument("--name is one name for ", uploads.size(),
                           " tensors; leave it out, or name one tensor");
  }
  ABSL_ASSIGN_OR_RETURN(const WeightsByName taken, FindTaken(client, uploads, arguments));
  Table table = WeightTable(">ERROR");
  Json weights = Json::array();
  absl::Status status;
  for (const Upload& upload : uploads) {
    bool is_kept = false;
    const Reply reply = SendOrKeep(client, source, upload, arguments, taken, is_kept);
    status = Prefixed(Quoted(upload.name) + ": ", reply.status());
    if (!status.ok()) break;
    const std::string error =
        reply->losses.empty()
            ? "-"
            : absl::StrFormat("%.2f%%", 100 * reply->losses[0].relative_rms_error);
    AddWeight(table, reply->weight, is_kept ? "kept" : error);
    if (arguments.json) weights.push_back(WeightJson(source, upload, *reply, is_kept));
    for (const std::string& note : reply->notes) notes.push_back(upload.name + ": " + note);
  }
  if (arguments.json) {
    std::cout << checkpoint::JsonText({{"weights", weights}, {"notes", notes}});
    return status;
  }
  if (!table.empty()) std::cout << table;  // Those before a failure are in the daemon.
  for (const std::string& note : notes) std::cout << "Note: " << Printable(note) << ".\n";
  return status;
}

absl::Status PutNpy(const client::Client& client, const PutArguments& arguments) {
  if (arguments.options.scheme.name.empty() || !arguments.tensors.empty()) {
    return InvalidArgument(Quoted(arguments.source), " holds one array of floats; name no tensor, ",
                           "and give a --scheme such as w4a16");
  }
  const Upload upload{.name = std::filesystem::path(arguments.source).stem(),
                      .put = [&](const auto& weight) -> Reply {
                        ABSL_ASSIGN_OR_RETURN(const Tensor rows, ReadNpy(arguments.source));
                        return client.QuantizeAndPut({rows}, arguments.options, weight);
                      }};
  return SendAll(client, nullptr, {upload}, arguments, {});
}

}  // namespace

absl::Status Put(const client::Client& client, const PutArguments& arguments) {
  if (IsNpy(arguments.source)) return PutNpy(client, arguments);
  ABSL_ASSIGN_OR_RETURN(const Checkpoint source, OpenSource(arguments.source));
  const bool quantizes = !arguments.options.scheme.name.empty();
  if (quantizes && arguments.tensors.empty()) {
    ABSL_RETURN_IF_ERROR(CheckFormatIsRead(source));
  }
  if (quantizes && arguments.tensors.empty() && IsQuantized(source)) {
    return InvalidArgument(Quoted(source.path()), " is quantized already; leave out --scheme, or ",
                           "name the float tensors to put");
  }
  std::vector<std::string> notes;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Upload> uploads,
                        quantizes ? FloatUploads(client, source, arguments)
                                  : StoredUploads(client, source, arguments, notes));
  return SendAll(client, &source, uploads, arguments, std::move(notes));
}

}  // namespace quantd::cli
