// Finding devices and choosing kernels, without a GPU.

#include <filesystem>
#include <fstream>

#include "devices/cuda/diagnosis.h"
#include "devices/open_devices.h"
#include "formats/presets.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "tests/kernels/fixture.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Preset;
using enum Sparsity;

constexpr int kCapabilities[] = {80, 86, 89, 90, 100, 120};

std::vector<std::string_view> Choices(const Scheme& scheme,
                                      const std::vector<std::string>& disabled = {}) {
  std::vector<std::string_view> names;
  for (const int capability : kCapabilities)
    names.push_back(ChooseKernel(scheme, kFloat16, capability, disabled).name);
  return names;
}

TEST(KernelTableTest, EachArchitectureGetsItsOwnKernelWhereThereIsOne) {
  using ::testing::ElementsAre;
  EXPECT_THAT(Choices({kW4a16}), ElementsAre("sm80_w4a16", "sm80_w4a16", "sm80_w4a16", "sm90_w4a16",
                                             "sm80_w4a16", "sm80_w4a16"));
  EXPECT_THAT(Choices({kW4afp8}), ElementsAre("sm80_w4afp8", "sm80_w4afp8", "sm89_w4afp8",
                                              "sm90_w4afp8", "sm80_w4afp8", "sm89_w4afp8"));
  EXPECT_THAT(Choices({kNvfp4}), ElementsAre("sm80_nvfp4", "sm80_nvfp4", "sm80_nvfp4", "sm90_nvfp4",
                                             "sm100_nvfp4", "sm120_nvfp4"));
  EXPECT_THAT(Choices({kFp8, kPerTensor}),
              ElementsAre("sm80_fp8", "sm80_fp8", "sm89_fp8", "sm90_fp8", "sm80_fp8", "sm89_fp8"));
  EXPECT_THAT(Choices({kFp8, kFp8BlockSize}), ::testing::Each(::testing::EndsWith("_fp8_squares")));
  EXPECT_THAT(Choices({kW8a8, kPerChannel, true, kBlock, 32}), ::testing::Each("sm80_w8a8_block"));
  EXPECT_THAT(Choices({kW8a8, kPerChannel, true, kBlock, 64}),
              ::testing::Contains("sm90_w8a8_block"));
}

TEST(KernelTableTest, NoKernelLeavesMoreThan128InputsToFp8TensorCores) {
  for (const Kernel& kernel : Kernels()) {
    const bool on_fp8 = kernel.native && ActivationTypeOf(kernel.preset) == ActivationType::kE4m3;
    EXPECT_EQ(kernel.fp8_sum_inputs > 0, on_fp8) << kernel.name;
    EXPECT_LE(kernel.fp8_sum_inputs, 128) << kernel.name;
  }
}

TEST(KernelTableTest, EverySchemeHasATensorCoreKernelOnEveryArchitecture) {
  for (const KernelSupport& cell : SupportMatrix()) {
    EXPECT_THAT(cell.kernel, ::testing::HasSubstr(std::string(Name(cell.preset))));
    EXPECT_EQ(cell.kernel.ends_with("_2of4"), cell.sparsity == kTwoOfFour) << cell.kernel;
    EXPECT_EQ(cell.kernel.ends_with("_block"), cell.sparsity == kBlock) << cell.kernel;
  }
}

TEST(KernelTableTest, LaterChipsGetTheKernelsOfTheirFamily) {
  EXPECT_EQ(ChooseKernel({kNvfp4}, kE4m3, 103).name, "sm100_nvfp4");
  EXPECT_EQ(ChooseKernel({kNvfp4}, kE4m3, 107).name, "sm100_nvfp4");
  EXPECT_EQ(ChooseKernel({kNvfp4}, kE4m3, 121).name, "sm120_nvfp4");
  EXPECT_EQ(ChooseKernel({kW4afp8}, kFloat16, 121).name, "sm89_w4afp8");
  for (const int capability : {87, 88, 103, 107, 121}) {
    EXPECT_THAT(SchemesLeftToPlainKernel(capability, {}), ::testing::IsEmpty()) << capability;
  }
}

TEST(KernelTableTest, SchemesThatFallBackToThePlainKernelAreNamed) {
  const std::vector<std::string> disabled = {"sm80_w4a16", "sm80_w8a8_2of4", "sm90_w8a8_2of4"};
  EXPECT_THAT(SchemesLeftToPlainKernel(90, disabled), ::testing::ElementsAre("w8a8_2of4"));
  EXPECT_THAT(SchemesLeftToPlainKernel(130, {}), ::testing::Contains("w4a16"));
}

TEST(KernelTableTest, DisabledKernelHandsOverToThePortableOneAndThatToThePlainOne) {
  EXPECT_THAT(Choices({kNvfp4}, {"sm90_nvfp4", "sm100_nvfp4", "sm120_nvfp4"}),
              ::testing::Each("sm80_nvfp4"));
  EXPECT_THAT(Choices({kW4afp8}, {"sm90_w4afp8", "sm89_w4afp8", "sm80_w4afp8"}),
              ::testing::Each("cuda_plain"));
}

TEST(KernelTableTest, Mxfp4StaysOnTensorCoresHoweverFarApartItsScalesLie) {
  const auto name = [](Preset preset, int spread, int input_group_size = 0) {
    return ChooseKernel({.preset = preset, .input_group_size = input_group_size}, kUInt8, 90, {},
                        spread)
        .name;
  };
  EXPECT_EQ(name(kMxfp4, 17), "sm90_mxfp4");
  EXPECT_EQ(name(kMxfp4, 18), "sm80_mxfp4_float32");
  EXPECT_EQ(name(kMxfp4afp8, 11), "sm90_mxfp4afp8");
  EXPECT_EQ(name(kMxfp4afp8, 12), "sm90_mxfp4afp8_widened");
  EXPECT_EQ(name(kMxfp4afp8, 254), "sm80_mxfp4afp8_float32");
  EXPECT_EQ(name(kMxfp4afp8, 12, 128), "sm80_mxfp4afp8_spans");
  EXPECT_EQ(name(kMxfp4afp8, 254, 128), "sm80_mxfp4afp8_spans_float32");
}

TEST(KernelTableTest, Float32ScalesHaveTensorCoreKernelsOfTheirOwn) {
  for (const int capability : kCapabilities) {
    EXPECT_EQ(ChooseKernel({kW4a16, 64}, kFloat32, capability).name, "sm80_w4a16_float32");
    EXPECT_EQ(ChooseKernel({kW4a16, 128}, kFloat32, capability).name,
              capability == 90 ? "sm90_w4a16_float32" : "sm80_w4a16_float32");
    EXPECT_EQ(ChooseKernel({kW8a16, 64, true, kTwoOfFour}, kFloat32, capability).name,
              "sm80_w8a16_float32_2of4");
  }
  EXPECT_EQ(ChooseKernel({kW8a8}, kFloat32, 80).name, "sm80_w8a8");
}

TEST(KernelTableTest, ActivationsOfAnotherTypeAreSplitIntoEnoughLimbs) {
  const auto limbs = [](Preset preset, DType weights) {
    std::vector<int> counts;
    for (const DType x : {kFloat16, kBFloat16, kFloat32}) {
      counts.push_back(LimbRows(ChooseKernel({preset}, weights, 80), preset, weights, x));
    }
    return counts;
  };
  using ::testing::ElementsAre;
  EXPECT_THAT(limbs(kW4a16, kFloat16), ElementsAre(0, 1, 2));
  EXPECT_THAT(limbs(kW16a16, kBFloat16), ElementsAre(2, 0, 4));
  EXPECT_THAT(limbs(kW8a16, kFloat32), ElementsAre(0, 1, 2));
  EXPECT_THAT(limbs(kNvfp4a16, kE4m3), ElementsAre(0, 0, 2));
  EXPECT_THAT(limbs(kW8a8, kFloat16), ElementsAre(0, 0, 0));
  EXPECT_EQ(LimbRows(PlainKernel(), kW4a16, kFloat16, kFloat32), 0);
}

TEST(OpenDevicesTest, RepeatedDevicesGetDistinctNames) {
  const OpenedDevices opened = Ok(OpenDevices({.devices = "cpu, cpu,reference"}));
  ASSERT_EQ(opened.devices.size(), 3);
  EXPECT_EQ(opened.devices[1]->info().name, "cpu#2");
}

TEST(OpenDevicesTest, BadOptionsAreRefusedByName) {
  EXPECT_TRUE(
      Refused(OpenDevices({.devices = "gpu0"}).status(), {"--devices", "\"gpu0\"", "auto"}));
  EXPECT_TRUE(Refused(OpenDevices({.devices = ""}).status(), {"--devices"}));
  EXPECT_TRUE(Refused(OpenDevices({.devices = "999"}).status(), {"--devices", "999"}));
  EXPECT_TRUE(Refused(OpenDevices({.force_capability = 75}).status(), {"--force-arch", "sm75"}));
}

TEST(OpenDevicesTest, UnknownKernelToDisableIsOnlyANote) {
  const OpenedDevices opened =
      Ok(OpenDevices({.devices = "cpu", .disabled_kernels = {"sm90_fp8_long_sums", "sm90_fp8"}}));
  EXPECT_THAT(opened.notes, ::testing::ElementsAre(::testing::HasSubstr("\"sm90_fp8_long_sums\"")));
}

TEST(DiagnosisTest, OnlyAMachineWithoutAGpuFallsBackToTheCpu) {
  constexpr auto kCode = absl::StatusCode::kFailedPrecondition;
  EXPECT_EQ(cuda::Diagnose({35, "", 0, 12090, false}), absl::OkStatus());
  EXPECT_EQ(cuda::Diagnose({100, "", 13000, 12090, false}), absl::OkStatus());
  EXPECT_TRUE(
      Fails(cuda::Diagnose({35, "", 0, 12090, true}), kCode, {"libcuda.so.1", "--devices cpu"}));
  EXPECT_TRUE(
      Fails(cuda::Diagnose({35, "", 11040, 12090, true}), kCode, {"CUDA 11.4", "12.0 (R525)"}));
  EXPECT_TRUE(Fails(cuda::Diagnose({803, "driver mismatch", 12020, 12090, false}), kCode,
                    {"803", "driver mismatch", "12.2"}));
}

TEST(DiagnosisTest, GpuIsPresentIfItHasADeviceFileAndIsNotHidden) {
  const auto dev = std::filesystem::path(::testing::TempDir()) / ("dev" + std::to_string(getpid()));
  std::filesystem::create_directories(dev);
  std::ofstream(dev / "nvidiactl").put('\n');
  EXPECT_FALSE(cuda::GpuIsPresent(dev, nullptr));
  std::ofstream(dev / "nvidia3").put('\n');
  EXPECT_TRUE(cuda::GpuIsPresent(dev, nullptr));
  EXPECT_TRUE(cuda::GpuIsPresent(dev, "0"));
  EXPECT_FALSE(cuda::GpuIsPresent(dev, ""));
  EXPECT_FALSE(cuda::GpuIsPresent(dev, "-1"));
  std::filesystem::remove_all(dev);
}

}  // namespace
}  // namespace quantd::testing
