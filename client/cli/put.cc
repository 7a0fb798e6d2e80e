#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/checkpoint/names.h"
#include "client/cli/commands.h"
#include "client/cli/npy.h"
#include "client/cli/python.h"
#include "client/cli/table.h"
#include "client/cli/uploads.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Json;
using checkpoint::TensorName;
using Reply = absl::StatusOr<client::PutReply>;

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
// Sets `is_kept` if a weight had the name already, or took it in the meantime.
Reply SendOrKeep(const client::Client& client, const Checkpoint* source, const Upload& upload,
                 const PutArguments& arguments, const WeightsByName& taken, bool& is_kept) {
  const std::string name = WeightName(upload, arguments);
  is_kept = taken.contains(name);
  if (is_kept) return client::PutReply{.weight = taken.at(name)};
  client::WeightOptions options{.name = name};
  if (!arguments.force) options.replaces = client::kFreeName;  // It may have been taken since.
  Reply reply = Send(client, source, upload, arguments.options, options);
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
  if (!upload.members.empty()) {
    json.update({{"module", architecture.ModuleName(parent)},
                 {"experts", upload.members.size()},
                 {"part", last}});
  } else if (const std::string_view experts = checkpoint::ExpertsOf(upload.name);
             !experts.empty()) {
    json.update({{"module", architecture.ModuleName(experts)},
                 {"expert", upload.as_expert.expert},
                 {"part", last}});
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
                      .read_floats = [&] { return ReadNpy(arguments.source); }};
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
  ABSL_ASSIGN_OR_RETURN(const std::vector<Upload> uploads, UploadsOf(source, arguments, notes));
  return SendAll(client, &source, uploads, arguments, std::move(notes));
}

}  // namespace quantd::cli
