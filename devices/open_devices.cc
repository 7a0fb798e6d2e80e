#include "devices/open_devices.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "devices/cuda/discovery.h"
#include "devices/host/host_device.h"
#include "formats/status.h"
#include "kernels/cuda/plan/kernel_table.h"

namespace quantd {
namespace {

absl::Status CheckKernelOptions(const DeviceOptions& options, std::vector<std::string>& notes) {
  if (options.force_capability != 0 && FamilyOf(options.force_capability) == 0) {
    return InvalidArgument("--force-arch is sm", options.force_capability,
                           "; use sm80, sm86, sm89 or sm90");
  }
  std::vector<std::string_view> names;
  for (const Kernel& kernel : Kernels()) names.push_back(kernel.name);
  for (const std::string& name : options.disabled_kernels) {
    if (std::ranges::count(names, name) == 0) {
      notes.push_back(absl::StrCat("--disable-kernels holds ", Quoted(name),
                                   ", which this version does not have, so it is ignored; the "
                                   "kernels are ",
                                   absl::StrJoin(names, ", ")));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ListDevices(const std::string& devices,
                                                     std::vector<std::string>& notes) {
  if (devices != "auto") return absl::StrSplit(devices, ',');
  ABSL_ASSIGN_OR_RETURN(const int count, cuda::CountGpus());
  std::vector<std::string> entries(count);
  for (int i = 0; i < count; ++i) entries[i] = absl::StrCat(i);
  if (count == 0) {
    notes.emplace_back("no GPU found; computing on the CPU");
    entries.emplace_back("cpu");
  }
  return entries;
}

absl::StatusOr<int> ParseGpuNumber(std::string_view entry) {
  int ordinal = 0;
  if (!absl::SimpleAtoi(entry, &ordinal) || ordinal < 0) {
    return InvalidArgument("--devices holds ", Quoted(entry),
                           "; use auto, cpu, or GPU numbers such as 0,1");
  }
  ABSL_ASSIGN_OR_RETURN(const int count, cuda::CountGpus());
  if (ordinal >= count) {
    return InvalidArgument("--devices names GPU ", ordinal, ", but ", count,
                           " GPUs were found; they count from 0, and auto takes what is there");
  }
  return ordinal;
}

}  // namespace

absl::StatusOr<OpenedDevices> OpenDevices(const DeviceOptions& options) {
  OpenedDevices opened;
  ABSL_RETURN_IF_ERROR(CheckKernelOptions(options, opened.notes));
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> entries,
                        ListDevices(options.devices, opened.notes));
  std::map<std::string, int> uses;
  const auto distinct = [&uses](const std::string& name) {
    const int use = ++uses[name];
    return use == 1 ? name : absl::StrCat(name, "#", use);
  };
  for (const std::string& padded : entries) {
    const std::string_view entry = absl::StripAsciiWhitespace(padded);
    if (entry == "cpu") {
      opened.devices.push_back(MakeCpuDevice(distinct("cpu")));
    } else if (entry == "reference") {
      opened.devices.push_back(MakeReferenceDevice(distinct("reference")));
    } else {
      ABSL_ASSIGN_OR_RETURN(const int ordinal, ParseGpuNumber(entry));
      const std::string name = distinct(absl::StrCat("cuda:", ordinal));
      ABSL_ASSIGN_OR_RETURN(opened.devices.emplace_back(),
                            cuda::OpenGpu(ordinal, name, options, opened.notes));
    }
  }
  return opened;
}

}  // namespace quantd
