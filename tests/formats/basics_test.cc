// Narrow floats, tensors and the thread pool.

#include <atomic>
#include <cmath>
#include <thread>

#include "formats/parallel.h"
#include "formats/status.h"
#include "tests/formats/samples.h"

namespace quantd::testing {
namespace {

using enum DType;

struct Minifloat {
  const char* name;
  int mantissa_bits;
  int bias;
  uint32_t largest;  // The last finite code.
  uint32_t sign;
  uint32_t (*encode)(float);
  float (*decode)(uint32_t);
};

template <auto kEncode>
uint32_t Encode(float value) {
  return kEncode(value);
}
template <auto kDecode>
float Decode(uint32_t code) {
  return kDecode(code);
}

constexpr Minifloat kMinifloats[] = {
    {"float16", 10, 15, 0x7BFF, 0x8000, Encode<EncodeFloat16>, Decode<DecodeFloat16>},
    {"bfloat16", 7, 127, 0x7F7F, 0x8000, Encode<EncodeBFloat16>, Decode<DecodeBFloat16>},
    {"e4m3", 3, 7, 0x7E, 0x80, Encode<EncodeE4m3>, Decode<DecodeE4m3>},
    {"e2m1", 1, 1, 7, 8, Encode<EncodeE2m1>, Decode<DecodeE2m1>},
};

TEST(MinifloatTest, EveryFiniteCodeHasTheValueOfItsFieldsAndEncodesBack) {
  for (const Minifloat& type : kMinifloats) {
    for (uint32_t code = 0; code <= type.largest; ++code) {
      const int one = 1 << type.mantissa_bits;
      const int exponent = code / one;
      const double value = std::ldexp(code % one + (exponent > 0 ? one : 0),
                                      std::max(exponent, 1) - type.bias - type.mantissa_bits);
      ASSERT_EQ(type.decode(code), value) << type.name;
      ASSERT_EQ(type.decode(code | type.sign), -value) << type.name;
      ASSERT_EQ(type.encode(value), code) << type.name;
      ASSERT_TRUE(code == 0 || type.encode(-value) == (code | type.sign)) << type.name;
    }
  }
}

TEST(MinifloatTest, EveryTieGoesToTheEvenCodeAndItsNeighboursToTheNearest) {
  for (const Minifloat& type : kMinifloats) {
    for (uint32_t code = 0; code < type.largest; ++code) {
      const auto tie = static_cast<float>((double{type.decode(code)} + type.decode(code + 1)) / 2);
      ASSERT_EQ(type.encode(tie), code + code % 2) << type.name;
      ASSERT_EQ(type.encode(std::nextafter(tie, 0.0F)), code) << type.name;
      ASSERT_EQ(type.encode(std::nextafter(tie, INFINITY)), code + 1) << type.name;
    }
  }
}

TEST(MinifloatTest, WideTypesOverflowAndNarrowOnesSaturate) {
  EXPECT_EQ(RoundTo(kFloat16, 65519.996F), 65504);
  EXPECT_EQ(RoundTo(kFloat16, -65520), -INFINITY);
  EXPECT_EQ(RoundTo(kBFloat16, 3.4e38F), INFINITY);
  EXPECT_EQ(RoundTo(kE4m3, -INFINITY), -448);
  EXPECT_EQ(EncodeE2m1(INFINITY), 7);
  EXPECT_EQ(EncodeE2m1(-0.1F), 8);
  EXPECT_EQ(EncodeE2m1(-0.0F), 0);
  for (const DType dtype : {kFloat16, kBFloat16, kE4m3}) {
    EXPECT_TRUE(IsNan(RoundTo(dtype, BitsToFloat(0x7F800001))));
  }
}

TEST(TensorTest, SizesAreCheckedBeforeMemoryIsTaken) {
  EXPECT_EQ(Ok(ByteSize(kFloat16, {{1 << 16, 1 << 16}})), int64_t{1} << 33);
  EXPECT_EQ(Ok(ByteSize(kInt64, {})), 8);
  EXPECT_EQ(Ok(ByteSize(kInt64, {{0, 5}})), 0);
  EXPECT_TRUE(Refused(Tensor::Zeros(kInt8, {2, -1}).status(), {"negative"}));
  EXPECT_TRUE(Refused(Tensor::Zeros(kInt8, {0, 1LL << 32, 1LL << 32}).status(), {"2^56"}));
  EXPECT_TRUE(Refused(Tensor::Zeros(kInt8, Shape(9, 1)).status(), {"9 extents"}));
}

TEST(TensorTest, WrapSharesAlignedBytesAndCopiesOthers) {
  const Tensor bytes = Filled<uint8_t>(kUInt8, {9}, {1, 2, 3});
  const auto wrap = [&](size_t offset, size_t size) {
    return Tensor::Wrap(kInt32, {2}, bytes.bytes().subspan(offset, size), nullptr);
  };
  EXPECT_EQ(Ok(wrap(0, 8)).data(), bytes.data());
  const Tensor moved = Ok(wrap(1, 8));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(moved.data()) % 4, 0);
  EXPECT_EQ(moved.data<int32_t>()[0], 0x02010302);
  EXPECT_TRUE(Refused(wrap(0, 7).status(), {"7 bytes", "takes 8"}));
}

TEST(TensorTest, CastRoundsToNearest) {
  EXPECT_EQ(Ok(Filled<float>(kFloat32, {1}, {2051}).Cast(kFloat16)).FloatAt(0), 2052);
}

TEST(StatusTest, QuotedTextIsOneShortLine) {
  EXPECT_EQ(Quoted("a\"b\n"), R"("a\"b\n")");
  EXPECT_EQ(Quoted(std::string(199, 'x') + "é"), '"' + std::string(199, 'x') + "\"...");
}

TEST(ParallelTest, NestedAndConcurrentLoopsVisitEachIndexOnce) {
  constexpr int kSide = 101;
  constexpr int kCallers = 3;
  constexpr int64_t kCostly = 1 << 20;
  std::vector<std::atomic<int>> visits(kSide * kSide);
  const auto visit_all = [&] {
    ParallelFor(kSide, kCostly, [&](int64_t first_row, int64_t last_row) {
      for (int64_t row = first_row; row < last_row; ++row) {
        ParallelFor(kSide, kCostly, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) ++visits[row * kSide + i];
        });
      }
    });
  };
  std::vector<std::jthread> callers(kCallers);
  for (std::jthread& caller : callers) caller = std::jthread(visit_all);
  callers.clear();
  EXPECT_EQ(std::count(visits.begin(), visits.end(), kCallers), kSide * kSide);
}

TEST(ParallelTest, FindFirstGivesTheLowestMatch) {
  for (int64_t first = 0; first < 1000; ++first) {
    const auto matches = [first](int64_t i) { return i == first || i > first + 300; };
    ASSERT_EQ(FindFirst(1000, 1 << 20, matches), first);
  }
  EXPECT_EQ(FindFirst(1000, 1 << 20, [](int64_t) { return false; }), std::nullopt);
  EXPECT_EQ(FindFirst(0, 1, [](int64_t) { return true; }), std::nullopt);
}

}  // namespace
}  // namespace quantd::testing
