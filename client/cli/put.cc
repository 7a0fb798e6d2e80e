#include <algorithm>
#include <functional>
#include <iostream>
#include <set>

#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Matrix;
using checkpoint::StoredLayer;
using checkpoint::TensorName;
using Reply = absl::StatusOr<client::PutReply>;

// A weight to make.
struct Upload {
  std::string name;
  std::string bias;     // The tensor that holds it, if there is such a one,
  int64_t expert = -1;  // and its row there if it holds those of all experts.
  std::function<Reply(const client::WeightOptions&)> put;
};

Upload UploadOf(const client::Client& client, const Checkpoint& source, const Matrix& matrix,
                const client::QuantizeOptions& options) {
  return {.name = matrix.layer.empty() ? matrix.tensor : matrix.layer,
          .bias = TensorName(matrix.layer, "bias"),
          .put = [&client, &source, matrix, &options](const auto& weight) -> Reply {
            ABSL_ASSIGN_OR_RETURN(const Tensor rows, source.ReadRows(matrix, 0, matrix.n));
            return client.QuantizeAndPut({rows}, options, weight);
          }};
}

absl::StatusOr<std::vector<Upload>> FloatUploads(const client::Client& client,
                                                 const Checkpoint& source,
                                                 const PutArguments& arguments) {
  const checkpoint::Architecture architecture = source.architecture();
  const SafetensorsEntries& entries = source.entries();
  std::vector<std::string> names = arguments.tensors;
  if (names.empty()) {
    for (const auto& [name, entry] : entries) {
      if (ReasonToKeep(name, ListMatrices(entries, name, architecture)).empty())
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
    uploads.push_back({.name = name, .put = [&, name](const auto& weight) -> Reply {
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
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ReadTensors(source, layer, expert));
  ABSL_ASSIGN_OR_RETURN(const client::UnpackReply unpacked,
                        client.Unpack(tensors, layer.layout, layer.options));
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
  std::vector<Upload> uploads;
  for (const StoredLayer& layer : layers.empty() ? contents.layers : layers) {
    for (int64_t expert = 0; expert < layer.matrix_count(); ++expert) {
      const bool is_stacked = layer.experts > 0;
      uploads.push_back({.name = layer.MatrixName(expert),
                         .bias = is_stacked ? layer.name + "_bias" : TensorName(layer.name, "bias"),
                         .expert = is_stacked ? expert : -1,
                         .put = [&client, &source, layer, expert](const auto& weight) {
                           return PutStored(client, source, layer, expert, weight);
                         }});
    }
  }
  return uploads;
}

std::string WeightName(const Upload& upload, const PutArguments& arguments) {
  return arguments.prefix + arguments.name.value_or(upload.name);
}

absl::Status CheckNamesAreFree(const client::Client& client, const std::vector<Upload>& uploads,
                               const PutArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<client::Weight> weights, client.List());
  std::set<std::string> names;
  for (const Upload& upload : uploads) names.insert(WeightName(upload, arguments));
  std::vector<std::string> taken;
  for (const client::Weight& weight : weights) {
    if (!weight.name.empty() && names.contains(weight.name)) taken.push_back(weight.name);
  }
  if (taken.empty()) return absl::OkStatus();
  std::ranges::sort(taken, checkpoint::NaturalLess);
  return absl::AlreadyExistsError(absl::StrCat(
      "the daemon has weights named ", checkpoint::NamesText(taken),
      " already; add --prefix, such as second/, to keep both, or --force to replace them"));
}

Reply Send(const Checkpoint& source, const Upload& upload, const PutArguments& arguments) {
  client::WeightOptions options{.name = WeightName(upload, arguments)};
  if (!upload.bias.empty() && source.entries().contains(upload.bias)) {
    ABSL_ASSIGN_OR_RETURN(options.bias, source.ReaderOf(upload.bias).Read(upload.bias));
    if (upload.expert >= 0 && options.bias->rank() == 2 && upload.expert < options.bias->dim(0)) {
      options.bias = options.bias->Rows(upload.expert, 1).Reshaped({options.bias->dim(1)});
    }
  }
  return upload.put(options);
}

}  // namespace

absl::Status Put(const client::Client& client, const PutArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Checkpoint source, Checkpoint::Open(arguments.source));
  const bool quantizes = !arguments.options.scheme.name.empty();
  if (quantizes && arguments.tensors.empty() && IsQuantized(source)) {
    return InvalidArgument(Quoted(source.path()), " is quantized already; leave out --scheme, or ",
                           "name the float tensors to put");
  }
  std::vector<std::string> notes;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Upload> uploads,
                        quantizes ? FloatUploads(client, source, arguments)
                                  : StoredUploads(client, source, arguments, notes));
  if (arguments.name && uploads.size() > 1) {
    return InvalidArgument("--name is one name for ", uploads.size(),
                           " tensors; leave it out, or name one tensor");
  }
  if (!arguments.force) {
    ABSL_RETURN_IF_ERROR(CheckNamesAreFree(client, uploads, arguments));
  }
  Table table = WeightTable(">ERROR");
  absl::Status status;
  for (const Upload& upload : uploads) {
    const Reply reply = Send(source, upload, arguments);
    status = Prefixed(Quoted(upload.name) + ": ", reply.status());
    if (!status.ok()) break;
    AddWeight(
        table, reply->weight,
        quantizes ? absl::StrFormat("%.2f%%", 100 * reply->losses.at(0).relative_rms_error) : "-");
    for (const std::string& note : reply->notes) notes.push_back(upload.name + ": " + note);
  }
  if (!table.empty()) std::cout << table;  // Those before a failure are in the daemon.
  for (const std::string& note : notes) std::cout << "Note: " << Printable(note) << ".\n";
  return status;
}

}  // namespace quantd::cli
