// Operations whose tensors lie in the caller's memory, which a GPU pins, and sources that the host
// reads only in doubt.

#include "formats/placement.h"

#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "formats/status.h"
#include "kernels/reference/random.h"
#include "tests/quantize/fixture.h"

namespace quantd::testing {
namespace {

// Hands out one block piece by piece. It is full of NaN at first.
class CallersMemory final : public Placement {
 public:
  CallersMemory(Device& device, size_t size)
      : bytes_(static_cast<std::byte*>(
                   mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)),
               size) {
    std::memset(bytes_.data(), 0xFF, size);
    pin_ = device.Pin(bytes_);
  }
  CallersMemory(const CallersMemory&) = delete;
  CallersMemory& operator=(const CallersMemory&) = delete;
  ~CallersMemory() {
    pin_.reset();
    munmap(bytes_.data(), bytes_.size());
  }

  std::optional<Tensor> Place(DType dtype, const Shape& shape) override {
    const int64_t size = Ok(ByteSize(dtype, shape));
    const size_t start = std::exchange(used_, RoundUp(used_ + size, size_t{256}));
    CHECK_LE(used_, bytes_.size());
    return Ok(Tensor::Wrap(dtype, shape, bytes_.subspan(start, size), nullptr));
  }

  Tensor CopyOf(const Tensor& tensor) {
    Tensor copy = Place(tensor.dtype(), tensor.shape()).value_or(Tensor());
    CopyBytes(copy.mutable_data<std::byte>(), tensor.bytes());
    return copy;
  }

  bool Holds(const Tensor& tensor) const {
    return tensor.bytes().data() >= bytes_.data() && tensor.bytes().data() <= &bytes_.back();
  }
  void RewindTo(const Tensor& tensor) { used_ = tensor.bytes().data() - bytes_.data(); }

 private:
  std::span<std::byte> bytes_;
  size_t used_ = 0;
  std::shared_ptr<const void> pin_;
};

class PlacementTest : public DeviceTest {
 protected:
  static absl::StatusOr<QuantizeResult> QuantizeInDoubt(const Tensor& source,
                                                        const QuantizeOptions& options) {
    ABSL_ASSIGN_OR_RETURN(const QuantizeCall call,
                          MakeQuantizeCall({source}, options, SurveyTime::kInDoubt));
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const auto results, device().Quantize(call, trace));
    return results.front();
  }
};
QUANTD_TEST_ON_DEVICES(PlacementTest, (std::vector<std::string>{"cpu", "gpu"}));

TEST_P(PlacementTest, QuantizeAndDequantizeOfSeveralBandsWriteEveryByteInPlace) {
  const Tensor source = Ok(reference::RandomTensor(DType::kFloat32, {3 * 2048 + 100, 4096}, 1));
  const QuantizeOptions options = {.scheme = {.name = "w4a16", .symmetric = false}};
  const Quantized expected = QuantizeOn(device(), source, options).matrix;
  const Tensor weights = DequantizeOn(device(), expected);
  CallersMemory memory(device(), 224 << 20);
  const PlacementScope scope(&memory);
  const Quantized matrix = QuantizeOn(device(), memory.CopyOf(source), options).matrix;
  const Tensor restored = DequantizeOn(device(), matrix);
  EXPECT_TRUE(memory.Holds(matrix.codes) && memory.Holds(restored));
  EXPECT_TRUE(SameMatrix(matrix, expected));
  EXPECT_TRUE(SameTensor(restored, weights));
}

TEST_P(PlacementTest, EverySchemeWritesEveryByteOfAnOddShape) {
  const Tensor source = GaussianMatrix(DType::kFloat16, 37, 256 + 32);
  for (const SchemeSpec& scheme : DenseSchemes()) {
    const auto expected = TryQuantize(reference(), {source}, {.scheme = scheme});
    if (!expected.ok()) continue;
    CallersMemory memory(device(), 1 << 20);
    const PlacementScope scope(&memory);
    EXPECT_TRUE(SameMatrix(QuantizeOn(device(), source, {.scheme = scheme}).matrix,
                           expected->front().matrix))
        << scheme.name;
  }
}

TEST_P(PlacementTest, AGemmFollowsItsAddressesAlsoWhenItIsReplayed) {
  const Quantized w = Ok(reference::RandomMatrix({.scheme = {.group_size = 128}}, 2048, 256, 1));
  Trace trace;
  const auto weight = Ok(device().Load(w, std::nullopt, trace));
  CallersMemory memory(device(), 64 << 20);
  for (const int64_t m : {1, 7, 100, 5000}) {
    for (int run = 0; run < (m > 100 ? 2 : 14); ++run) {
      const Tensor x = Ok(reference::RandomTensor(DType::kFloat16, {m, w.k}, run));
      const Tensor expected = Ok(device().Gemm(*weight, Ok(MakeGemmCall(w, x, {})), trace));
      const Tensor first = memory.CopyOf(x);
      const Tensor placed = run % 2 == 0 ? first : memory.CopyOf(x);
      const PlacementScope scope(&memory);
      EXPECT_TRUE(
          SameTensor(Ok(device().Gemm(*weight, Ok(MakeGemmCall(w, placed, {})), trace)), expected))
          << m << " rows, run " << run;
      memory.RewindTo(first);
    }
  }
}

TEST_P(PlacementTest, ASourceThatIsReadOnlyInDoubtGetsTheSameAnswer) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const SchemeSpec& scheme : DenseSchemes()) {
    for (const char* method : {"rtn", "mse"}) {
      for (const auto& [size, odd] : {std::pair(1.0F, 0.5F),
                                      {0, 0},
                                      {1e-8F, 0},
                                      {1e-35F, 0},
                                      {1e20F, 0},
                                      {1, 7e4F},
                                      {1, kInfinity},
                                      {1, std::nanf("")}}) {
        const Tensor source = MatrixOf(DType::kFloat32, 8, 256, [&](int64_t row, int64_t column) {
          return row == 5 && column == 77 ? odd : size * std::sin(static_cast<float>(row + column));
        });
        QuantizeOptions options = {.scheme = scheme, .method = method};
        if (scheme.name == "w4a16") options.scale_dtype = DType::kFloat16;
        SCOPED_TRACE(absl::StrCat(scheme.name, " ", method, " ", size, " ", odd));
        const auto expected = TryQuantize(device(), {source}, options);
        const absl::StatusOr<QuantizeResult> actual = QuantizeInDoubt(source, options);
        ASSERT_EQ(actual.status(), expected.status());
        if (!actual.ok()) continue;
        EXPECT_TRUE(SameMatrix(actual->matrix, expected->front().matrix));
        EXPECT_EQ(actual->loss.relative_rms_error, expected->front().loss.relative_rms_error);
        EXPECT_EQ(actual->loss.source_norm, expected->front().loss.source_norm);
      }
    }
  }
}

}  // namespace
}  // namespace quantd::testing
