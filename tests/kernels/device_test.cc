// What the engine relies on: bounds on memory, two handles that overlap, and work done in bands.

#include <atomic>
#include <thread>

#include "devices/open_devices.h"
#include "formats/stack.h"
#include "formats/validate.h"
#include "tests/kernels/fixture.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum DType;

class DeviceContractTest : public DeviceTest {
 protected:
  // The most memory that the device is seen to hold during `work`, above what it held before.
  static int64_t PeakBytesOf(const std::function<void()>& work) {
    const int64_t before = device().memory_used_bytes();
    std::atomic<int64_t> peak = before;
    {
      const std::jthread watcher([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) peak = std::max<int64_t>(peak, device().memory_used_bytes());
      });
      work();
    }
    return peak - before;
  }
};
QUANTD_TEST_ON_DEVICES(DeviceContractTest, (std::vector<std::string>{"cpu", "gpu"}));

TEST_P(DeviceContractTest, AWeightHoldsWhatLoadBytesSaysUntilItGoes) {
  const int64_t before = device().memory_used_bytes();
  for (const MatrixKind& kind : EveryMatrixKind()) {
    const Quantized w = MatrixOf(kind, 130, 300);
    const Tensor bias = Gaussian(kFloat32, {w.n});
    const Resident resident(device(), w, bias);
    EXPECT_EQ(device().memory_used_bytes() - before, device().LoadBytes(w, bias).resident_bytes)
        << Describe(kind);
  }
  EXPECT_EQ(device().memory_used_bytes(), before);
  EXPECT_EQ(device().CheckHealth(), absl::OkStatus());
}

TEST_P(DeviceContractTest, SmallCallsTakeNoMemoryFromThePool) {
  Resident weight(device(), MatrixOf({{Preset::kW4a8, 128}}, 256, 1024));
  const Tensor x = Gaussian(kFloat16, {16, 1024});
  EXPECT_EQ(PeakBytesOf([&] {
              for (int i = 0; i < 20; ++i) weight.Times(x);
            }),
            0);
}

TEST_P(DeviceContractTest, BothHandlesShareAWeightWhileTheyQuantizeAndLoad) {
  const Quantized w = MatrixOf({{Preset::kW4a16, 128}}, 256, 2048);
  const GemmCall call = Ok(MakeGemmCall(w, Gaussian(kFloat16, {3, w.k}), {}));
  const QuantizeCall plan = Ok(MakeQuantizeCall({Gaussian(kFloat16, {256, 1024})}, {{"w4a8"}}));
  Trace unused;
  const auto weight = Ok(device().bulk().Load(w, std::nullopt, unused));
  const Tensor y = Ok(device().Gemm(*weight, call, unused));
  const Quantized quantized = Ok(device().Quantize(plan, unused))[0].matrix;
  const auto use = [&](Device& handle) {
    Trace trace;
    for (int i = 0; i < 10; ++i) {
      EXPECT_TRUE(SameTensor(Ok(handle.Gemm(*weight, call, trace)), y));
      EXPECT_TRUE(SameMatrix(Ok(handle.Quantize(plan, trace))[0].matrix, quantized));
      EXPECT_TRUE(SameTensor(Ok(handle.Gemm(*Ok(handle.Load(w, {}, trace)), call, trace)), y));
      EXPECT_EQ(handle.CheckHealth(), absl::OkStatus());
    }
  };
  const std::jthread bulk(use, std::ref(device().bulk()));
  const std::jthread rival(use, std::ref(device()));
  use(device());
}

TEST_P(DeviceContractTest, ADeviceListedTwiceOpensTwice) {
  const OpenedDevices opened =
      Ok(OpenDevices({.devices = GetParam() == "cpu" ? "cpu,cpu" : "0,0"}));
  ASSERT_EQ(opened.devices.size(), 2);
  EXPECT_EQ(opened.devices[1]->info().name, opened.devices[0]->info().name + "#2");
  Resident weight(*opened.devices[1], MatrixOf({{Preset::kW8a8}}, 64, 64));
  EXPECT_TRUE(weight.IsRight(Gaussian(kFloat16, {2, 64})));
  EXPECT_EQ(opened.devices[0]->memory_used_bytes() +
                opened.devices[1]->LoadBytes(weight.matrix(), {}).resident_bytes,
            opened.devices[1]->memory_used_bytes());
}

// Too large for a CPU's share of the suite.
class BandTest : public DeviceContractTest {};
QUANTD_TEST_ON_DEVICES(BandTest, (std::vector<std::string>{"gpu"}));

TEST_P(BandTest, LargeOperationsAreRightAndStayWithinTheirBounds) {
  for (const MatrixKind& kind :
       {MatrixKind{{Preset::kW4a16, 128, false}, kFloat16, /*act_order=*/true},
        {{Preset::kW8a8, kPerChannel, true, Sparsity::kTwoOfFour}},
        {{Preset::kW16a16, kPerChannel, true, Sparsity::kBlock, 64}}}) {
    SCOPED_TRACE(Describe(kind));
    const Quantized w = MatrixOf(kind, 17000, 4096);
    const LoadSize size = device().LoadBytes(w, std::nullopt);
    EXPECT_LT(size.scratch_bytes, w.size_bytes());
    std::optional<Resident> weight;
    EXPECT_LE(PeakBytesOf([&] { weight.emplace(device(), w); }),
              size.resident_bytes + size.scratch_bytes);

    const Tensor x = Gaussian(kFloat16, {1100, w.k});
    const GemmOptions options{.bias = Gaussian(kFloat32, {w.n}), .out_dtype = kFloat32};
    EXPECT_LE(PeakBytesOf([&] { EXPECT_TRUE(weight->IsRight(x, options)); }),
              device().ChainBytes(ChainOf(Ok(MakeGemmCall(w, x, options)), &w)));

    Trace trace;
    Tensor decoded;
    EXPECT_LE(PeakBytesOf([&] { decoded = Ok(device().Dequantize(w, kFloat16, trace)); }),
              device().DequantizeBytes(w, kFloat16));
    const QuantizeCall plan = Ok(MakeQuantizeCall({decoded}, {{"w4a16", 32}}));
    // One band is copied while another is rounded.
    EXPECT_LT(device().QuantizeBytes(plan), 80 << 20);
    ASSERT_GT(decoded.size_bytes(), 128 << 20);
    EXPECT_LE(PeakBytesOf([&] { Ok(device().Quantize(plan, trace)); }),
              device().QuantizeBytes(plan));
  }
}

TEST(SliceRowsTest, SlicesAreValidAndStackToTheWhole) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    SCOPED_TRACE(Describe(kind));
    const Quantized w = MatrixOf(kind, 384, 130);
    const std::vector<Quantized> slices = {Ok(SliceRows(w, 0, 128)), Ok(SliceRows(w, 128, 256))};
    EXPECT_EQ(Validate(slices[1]), absl::OkStatus());
    EXPECT_TRUE(SameMatrix(Ok(StackRows(slices)), w));
  }
}

}  // namespace
}  // namespace quantd::testing
