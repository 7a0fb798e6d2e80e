// Running one suite on every device.

#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "devices/device.h"

namespace quantd::testing {

// "reference", "cpu", "gpu", and the GPU again with the kernels of sm80, with those of sm89, and
// with none but the plain one.
std::vector<std::string> TestDeviceNames();
// The same without the reference.
std::vector<std::string> FastDeviceNames();

// A device of that list, or "gpu_without_pools", opened once; null if the machine has no GPU that
// can play the part.
Device* TestDevice(const std::string& name);

// Tests are skipped where the device is absent.
class DeviceTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  static Device& device() { return *TestDevice(GetParam()); }
  static Device& reference() { return *TestDevice("reference"); }
};

}  // namespace quantd::testing

#define QUANTD_TEST_ON_DEVICES(suite, names)                      \
  INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::ValuesIn(names), \
                           [](const auto& device) { return device.param; })
