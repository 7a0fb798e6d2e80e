// quantd with one device that a test steers by making files in the folder $PUPPET_STRINGS:
//
//   hold   while it exists, the device's operations wait
//   lost   once it exists, the device has a sticky error
//
// With $PUPPET_UUID, the device has that UUID, as a GPU has.

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <thread>

#include "server/program.h"
#include "tests/server/fake_device.h"

namespace {

constexpr int64_t kMemoryBytes = int64_t{1} << 30;

class Puppet final : public quantd::testing::FakeDevice {
 public:
  Puppet() : FakeDevice("puppet", kMemoryBytes), info_(FakeDevice::info()) {
    if (const char* uuid = std::getenv("PUPPET_UUID")) info_.uuid = uuid;
  }
  const quantd::DeviceInfo& info() const override { return info_; }

 private:
  quantd::DeviceInfo info_;
};

absl::StatusOr<quantd::OpenedDevices> OpenPuppet(const quantd::DeviceOptions& /*options*/) {
  const char* folder = std::getenv("PUPPET_STRINGS");
  if (folder == nullptr) return absl::InvalidArgumentError("PUPPET_STRINGS is not set");
  auto device = std::make_unique<Puppet>();
  device->on_operation = [strings = std::filesystem::path(folder), &is_lost = device->is_lost] {
    while (exists(strings / "hold")) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (exists(strings / "lost")) is_lost = true;
  };
  quantd::OpenedDevices opened;
  opened.devices.push_back(std::move(device));
  return opened;
}

}  // namespace

int main(int argc, char** argv) { return quantd::RunProgram(argc, argv, OpenPuppet); }
