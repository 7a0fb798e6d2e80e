#include "client/cli/store.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/cli/table.h"
#include "formats/byte_text.h"
#include "formats/safetensors/file.h"
#include "formats/status.h"
#include "server/store/files.h"
#include "server/store/layout.h"
#include "server/store/store.h"

namespace quantd::cli {
namespace {

using store::Store;
using store::WeightInfo;
using FaultKind = Store::Fault::Kind;

// A file that an export has until its end. It is not empty, so that no copy leaves it out.
constexpr char kUnfinishedExport[] = "unfinished-export";

struct StoreArguments {
  std::string directory;
  std::string prefix;
  bool repair = false;
  bool force = false;
  bool keep_existing = false;
};

std::string NameOrId(const auto& weight) {
  return weight.name.empty() ? weight.id : Printable(weight.name);
}

void KeepToPrefix(const std::string& prefix, auto& weights) {
  const size_t unnamed = std::erase_if(
      weights, [&](const auto& weight) { return weight.name.empty() && !prefix.empty(); });
  if (unnamed > 0)
    std::cout << "--prefix skips " << CountText(unnamed, "weight") << " without a name\n";
  std::erase_if(weights, [&](const auto& weight) { return !weight.name.starts_with(prefix); });
}

// What was copied, and what could not be. One damaged weight does not keep the others back.
class CopyTally {
 public:
  void Copied(int64_t bytes) {
    ++weights_;
    bytes_ += bytes;
  }
  void LeftOut(const std::string& weight, std::string_view reason) {
    ++left_out_;
    std::cerr << "Left out " << weight << ": " << reason << '\n';
  }
  absl::Status Finish(std::string_view verb) const {
    std::cout << verb << ' ' << CountText(weights_, "weight") << " (" << ByteText(bytes_) << ")\n";
    if (left_out_ == 0) return absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat(CountText(left_out_, "weight"),
                     " could not be read; restore or create again what is listed above"));
  }

 private:
  size_t weights_ = 0;
  size_t left_out_ = 0;
  int64_t bytes_ = 0;
};

absl::StatusOr<Store> OpenWholeStore(const std::string& directory) {
  if (!store::Exists(directory + "/" + kUnfinishedExport).value_or(false)) {
    return Store::OpenExisting(directory);
  }
  return absl::DataLossError(
      absl::StrCat(Quoted(directory), " is an export that did not finish; export again, or remove ",
                   kUnfinishedExport, " from it to use the weights that it has"));
}

std::string FaultText(const Store::Fault& fault, bool is_repaired) {
  const std::string weight = fault.weight.name.empty()
                                 ? fault.weight.id
                                 : absl::StrCat(NameOrId(fault.weight), " (", fault.weight.id, ")");
  const auto text = [&](std::string_view what, std::string_view repair) {
    return is_repaired ? absl::StrCat(weight, ": ", what, "; ", repair)
                       : absl::StrCat(weight, ": ", what);
  };
  switch (fault.kind) {
    case FaultKind::kUnreadable:
      return text(fault.detail, "");
    case FaultKind::kUnmarked:
      return text("its markers are missing", "restored them");
    case FaultKind::kSuperseded:
      return text("its markers are missing, and another weight has its name",
                  absl::StrCat("moved it to ", store::kLostAndFound, "/"));
    case FaultKind::kLostFile:
      return text("it holds a name, but its file is missing", "freed the name");
    case FaultKind::kWrongName:
      return text("it holds a name that is not its own", "freed that name");
  }
  return "";
}

absl::Status CheckStore(const StoreArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Store store, OpenWholeStore(arguments.directory));
  ABSL_ASSIGN_OR_RETURN(const Store::Examination found, store.Examine(/*reads_tensors=*/true));
  size_t lost = 0;
  size_t to_repair = 0;
  for (const Store::Fault& fault : found.faults) {
    const bool can_be_repaired = fault.kind != FaultKind::kUnreadable;
    if (can_be_repaired && arguments.repair) {
      ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("cannot repair ", NameOrId(fault.weight), ": "),
                                    store.Repair(fault)));
    }
    std::cout << FaultText(fault, can_be_repaired && arguments.repair) << '\n';
    lost += !can_be_repaired || fault.kind == FaultKind::kLostFile;
    to_repair += can_be_repaired && !arguments.repair;
  }
  int64_t bytes = 0;
  for (const WeightInfo& weight : found.weights) bytes += weight.size_bytes;
  std::cout << "Checked " << CountText(found.weights.size(), "weight") << " (" << ByteText(bytes)
            << "), and found " << CountText(found.faults.size(), "fault") << '\n';
  std::vector<std::string> remedies;
  if (to_repair > 0) remedies.push_back("add --repair to mend " + CountText(to_repair, "fault"));
  if (lost > 0) {
    remedies.push_back(absl::StrCat("no repair brings back ", CountText(lost, "weight"),
                                    ": import from a backup, or delete and create again"));
  }
  return remedies.empty() ? absl::OkStatus() : absl::DataLossError(absl::StrJoin(remedies, "; "));
}

absl::StatusOr<Store> BeginExport(const std::string& directory) {
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> entries, store::ListDirectory(directory));
  std::erase(entries, store::kLostAndFound);  // A fresh volume has a lost+found folder.
  if (!entries.empty()) {
    return absl::AlreadyExistsError(
        absl::StrCat(Quoted(directory), " is not empty; name a new folder for the export"));
  }
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot create " + Quoted(directory));
  ABSL_ASSIGN_OR_RETURN(const auto mark, File::CreateBeside(directory + "/" + kUnfinishedExport));
  constexpr std::string_view kNote =
      "quantctl store export has not finished writing this folder.\n";
  ABSL_RETURN_IF_ERROR(mark->Append(std::as_bytes(std::span(kNote))));
  ABSL_RETURN_IF_ERROR(mark->Publish());
  return Store::Open(directory);
}

// A list has each name that lasts through it, and a name always leads to one whole weight.
absl::Status ExportStore(const client::Client& client, const StoreArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(std::vector<client::Weight> weights, client.List());
  KeepToPrefix(arguments.prefix, weights);
  ABSL_ASSIGN_OR_RETURN(const Store store, BeginExport(arguments.directory));
  CopyTally tally;
  for (const client::Weight& listed : weights) {
    const absl::StatusOr<client::FetchReply> fetched =
        client.Fetch(listed.name.empty() ? listed : client::WeightRef::ByName(listed.name));
    if (absl::IsNotFound(fetched.status())) continue;
    if (client::IsUnreadable(fetched.status())) {
      tally.LeftOut(NameOrId(listed), fetched.status().message());
      continue;
    }
    const std::string context = absl::StrCat("cannot export ", NameOrId(listed), ": ");
    ABSL_RETURN_IF_ERROR(Prefixed(context, fetched.status()));
    const client::Weight& weight = fetched->weight;
    // It becomes a file's name.
    if (!store::IsId(weight.id)) return InvalidArgument(context, "its id is ", Quoted(weight.id));
    const WeightInfo info{.id = weight.id,
                          .name = weight.name,
                          .create_time = weight.create_time,
                          .replicas = std::max(weight.replicas, 1),
                          .owner = fetched->owner};
    ABSL_RETURN_IF_ERROR(Prefixed(
        context, store.Put(info, {fetched->matrix, fetched->bias}, absl::OkStatus).status()));
    tally.Copied(weight.size_bytes);
  }
  ABSL_RETURN_IF_ERROR(store::RemoveFile(arguments.directory + "/" + kUnfinishedExport));
  ABSL_RETURN_IF_ERROR(store::SyncDirectory(arguments.directory));
  return tally.Finish("Exported");
}

// Removes from `weights` those whose names the daemon has already and is to keep.
absl::Status SettleTakenNames(const client::Client& client, const StoreArguments& arguments,
                              std::vector<WeightInfo>& weights) {
  if (arguments.force) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(std::vector<client::Weight> existing, client.List());
  std::ranges::sort(existing, {}, &client::Weight::name);
  const auto is_taken = [&](const WeightInfo& weight) {
    return !weight.name.empty() &&
           std::ranges::binary_search(existing, weight.name, {}, &client::Weight::name);
  };
  const auto first = std::ranges::find_if(weights, is_taken);
  if (first == weights.end()) return absl::OkStatus();
  if (!arguments.keep_existing) {
    return absl::AlreadyExistsError(
        absl::StrCat("the daemon has ", std::ranges::count_if(weights, is_taken),
                     " of the names already, such as ", Quoted(first->name),
                     "; add --force to replace those weights, or --keep-existing to skip them"));
  }
  std::cout << "Kept " << CountText(std::erase_if(weights, is_taken), "weight")
            << " of the daemon's\n";
  return absl::OkStatus();
}

// A daemon may be writing to the store. A look at its files can miss a name that changes hands.
absl::Status AddMissedNames(const Store& store, std::vector<WeightInfo>& weights) {
  ABSL_ASSIGN_OR_RETURN(const Store::Index index, store.ReadIndex());
  ABSL_ASSIGN_OR_RETURN(const std::vector<WeightInfo> listed,
                        store.ListAfter(index, "", SIZE_MAX, [](const absl::Status&) {}));
  weights.insert(weights.end(), listed.begin(), listed.end());
  std::set<std::pair<std::string, std::string>> seen;
  std::erase_if(weights, [&](const WeightInfo& weight) {
    return !seen.emplace(weight.name, weight.name.empty() ? weight.id : "").second;
  });
  return absl::OkStatus();
}

// Those of whatever holds its name by now. NotFound if it has been deleted.
absl::StatusOr<store::WeightTensors> ReadNewest(const Store& store, WeightInfo& weight) {
  while (true) {
    absl::StatusOr<store::WeightTensors> tensors = store.Read(weight);
    if (!absl::IsNotFound(tensors.status()) || weight.name.empty()) return tensors;
    ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> holder, store.HolderOfName(weight.name));
    if (!holder || *holder == weight.id) return tensors;
    ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> info, store.Describe(*holder));
    if (info) weight = *std::move(info);
  }
}

absl::Status ImportStore(const client::Client& client, const StoreArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Store store, OpenWholeStore(arguments.directory));
  ABSL_ASSIGN_OR_RETURN(Store::Examination found, store.Examine(/*reads_tensors=*/false));
  ABSL_RETURN_IF_ERROR(AddMissedNames(store, found.weights));
  KeepToPrefix(arguments.prefix, found.weights);
  ABSL_RETURN_IF_ERROR(SettleTakenNames(client, arguments, found.weights));
  ABSL_ASSIGN_OR_RETURN(const client::ServerInfo server, client.GetServerInfo());
  CopyTally tally;
  for (const Store::Fault& fault : found.faults) {
    if (fault.kind == FaultKind::kUnreadable) tally.LeftOut(fault.weight.id, fault.detail);
    if (fault.kind == FaultKind::kLostFile) tally.LeftOut(fault.weight.id, "its file is missing");
  }
  for (WeightInfo& weight : found.weights) {
    const absl::StatusOr<store::WeightTensors> tensors = ReadNewest(store, weight);
    if (absl::IsNotFound(tensors.status())) continue;
    if (!tensors.ok()) {
      tally.LeftOut(NameOrId(weight), tensors.status().message());
      continue;
    }
    client::WeightOptions options{
        .name = weight.name,
        .bias = tensors->bias,
        .replicas = static_cast<int>(std::min(weight.replicas, std::ssize(server.devices)))};
    // A writer may have taken the name since the list was read.
    if (!arguments.force && !weight.name.empty()) options.replaces = client::kFreeName;
    absl::StatusOr<client::PutReply> put = client.Put(std::vector{tensors->matrix}, options);
    if (!put.ok() && absl::IsFailedPrecondition(put.status()) && arguments.keep_existing &&
        client.Get(client::WeightRef::ByName(weight.name)).ok()) {
      continue;
    }
    if (!put.ok()) {
      tally.Finish("Imported").IgnoreError();
      return {put.status().code(),
              absl::StrCat("cannot import ", NameOrId(weight), ": ", put.status().message(),
                           arguments.force ? ". Run it again with --force"
                                           : ". --keep-existing goes on from here")};
    }
    if (weight.name.empty()) std::cout << weight.id << " is now " << put->weight.id << '\n';
    tally.Copied(weight.size_bytes);
  }
  return tally.Finish("Imported");
}

}  // namespace

void AddStore(CLI::App& app, absl::Status& status,
              const std::function<std::function<void()>(const ClientCommand&)>& with_client) {
  const auto arguments = std::make_shared<StoreArguments>();
  CLI::App* store = app.add_subcommand("store", "Check a store, or back up and restore weights");
  store->require_subcommand(1);
  const auto add = [&](const char* name, const char* help, const char* directory_help) {
    CLI::App* command = store->add_subcommand(name, help);
    command->add_option("DIR", arguments->directory, directory_help)
        ->required()
        ->check([](const std::string& path) { return path.empty() ? "the path is empty" : ""; });
    return command;
  };
  constexpr const char* kStoreHelp = "A daemon's --store, or an export";
  constexpr const char* kPrefixHelp = "Only the weights whose names start with this";

  CLI::App* check = add("check", "Verify every file and name of a store", kStoreHelp);
  check->add_flag("--repair", arguments->repair, "Restore names from the headers of the files");
  check->callback([&status, arguments] { status = CheckStore(*arguments); });

  CLI::App* save =
      add("export", "Copy a running daemon's weights into a folder", "A new or empty folder");
  save->add_option("--prefix", arguments->prefix, kPrefixHelp);
  save->callback(
      with_client([arguments](const auto& client) { return ExportStore(client, *arguments); }));

  CLI::App* load = add("import", "Copy a folder's weights into a running daemon", kStoreHelp);
  load->add_option("--prefix", arguments->prefix, kPrefixHelp);
  CLI::Option* force =
      load->add_flag("--force", arguments->force, "Replace the weights that have the same names");
  load->add_flag("--keep-existing", arguments->keep_existing,
                 "Skip the weights whose names are taken")
      ->excludes(force);
  load->callback(
      with_client([arguments](const auto& client) { return ImportStore(client, *arguments); }));
}

}  // namespace quantd::cli
