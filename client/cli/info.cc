#include <algorithm>
#include <iostream>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "formats/byte_text.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using client::ServerInfo;

std::string ArchText(int capability) {
  return capability == 0 ? "-" : absl::StrCat("sm", capability);
}

std::string ListText(const std::vector<std::string>& words) {
  return words.empty() ? "-" : absl::StrJoin(words, " ");
}

Table Devices(const ServerInfo& info) {
  Table table({"DEVICE", "MODEL", "ARCH", ">USED", ">MEMORY", "DISABLED KERNELS"});
  for (const ServerInfo::Device& device : info.devices) {
    std::string arch = ArchText(device.compute_capability);
    if (device.kernel_capability != device.compute_capability) {
      absl::StrAppend(&arch, " as ", ArchText(device.kernel_capability));
    }
    table.Add({device.name, device.model, arch, ByteText(device.memory_used_bytes),
               ByteText(device.memory_total_bytes), ListText(device.disabled_kernels)});
  }
  return table;
}

Table Schemes(const ServerInfo& info) {
  Table table({"SCHEME", "CODES", "ACTIVATIONS", "GROUP SIZES", "SPARSITY", "RULES"});
  for (const ServerInfo::Scheme& scheme : info.schemes) {
    std::vector<std::string> kinds;
    kinds.reserve(scheme.sparsities.size());
    for (const Sparsity sparsity : scheme.sparsities) kinds.emplace_back(Name(sparsity));
    table.Add({scheme.name, scheme.codes, scheme.activations,
               absl::StrJoin(scheme.group_sizes, " "), ListText(kinds), ListText(scheme.rules)});
  }
  return table;
}

Table Layouts(const ServerInfo& info) {
  Table table({"SCHEME", "LAYOUTS"});
  for (const ServerInfo::Scheme& scheme : info.schemes) {
    table.Add({scheme.name, ListText(scheme.layouts)});
  }
  return table;
}

Table Kernels(const ServerInfo& info) {
  std::set<int> capabilities;
  std::vector<std::string> rows;
  std::map<std::pair<std::string, int>, std::string> cells;
  for (const ServerInfo::Kernel& kernel : info.kernels) {
    std::string row = kernel.scheme;
    if (kernel.sparsity != Sparsity::kDense) absl::StrAppend(&row, " ", Name(kernel.sparsity));
    if (std::ranges::count(rows, row) == 0) rows.push_back(row);
    capabilities.insert(kernel.compute_capability);
    cells[{row, kernel.compute_capability}] =
        absl::StrCat(kernel.native ? "native" : "emulated", kernel.run_on_hardware ? "" : "*");
  }
  std::vector<std::string> titles = {"GPU KERNELS"};
  for (const int capability : capabilities) titles.push_back(ArchText(capability));
  Table table(titles);
  for (const std::string& row : rows) {
    std::vector<std::string> line = {row};
    for (const int capability : capabilities) line.push_back(cells[{row, capability}]);
    table.Add(line);
  }
  return table;
}

}  // namespace

absl::Status Info(const client::Client& client) {
  ABSL_ASSIGN_OR_RETURN(const ServerInfo info, client.GetServerInfo());
  std::cout << "quantd " << Printable(info.version) << " at " << Printable(client.address())
            << "\n\n"
            << Devices(info) << '\n'
            << Schemes(info) << '\n'
            << Layouts(info) << '\n'
            << Kernels(info) << "* compiled for this architecture, but not yet run on it\n\n"
            << "Limits: " << ByteText(info.max_message_bytes) << " a message, "
            << ByteText(info.max_tensor_bytes) << " a tensor, " << ByteText(info.max_buffer_bytes)
            << " in buffers, " << ByteText(info.max_name_bytes) << " a name\n";
  return absl::OkStatus();
}

}  // namespace quantd::cli
