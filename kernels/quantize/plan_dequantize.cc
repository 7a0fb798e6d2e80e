#include <array>
#include <mutex>

#include "formats/parallel.h"
#include "formats/status.h"
#include "kernels/quantize/plan.h"

namespace quantd {
namespace {

// The codes of the least and the greatest weight that a group can hold.
std::array<uint32_t, 2> ExtremeCodes(const QuantizedView& w) {
  switch (CodeTypeOf(w.scheme.preset)) {
    case CodeType::kInt4:
      return {0, 15};
    case CodeType::kE2m1:
      return {15, 7};
    case CodeType::kInt8:
      return {0x80, 0x7F};
    default:
      if (w.float_type == DType::kBFloat16) return {0xFF7F, 0x7F7F};
      return {0xFBFF, 0x7BFF};
  }
}

// The first column of row `n` that overflows `dtype`, or w.k. The scales clear most rows.
int64_t FirstOverflow(const QuantizedView& w, int64_t n, DType dtype) {
  const auto fits = [&](float weight) { return IsFinite(RoundTo(dtype, weight)); };
  const auto [least, greatest] = ExtremeCodes(w);
  bool clear = true;
  for (int64_t group = 0; clear && group < GroupCount(w.scheme, w.k); ++group) {
    const GroupParams params = ParamsOf(w, n, group);
    clear = fits(Dequantized(w, n, least, params)) && fits(Dequantized(w, n, greatest, params));
  }
  int64_t k = clear ? w.k : 0;
  while (k < w.k && fits(DequantizedAt(w, n, k))) ++k;
  return k;
}

}  // namespace

absl::StatusOr<DType> PlanDequantize(const Quantized& matrix, std::optional<DType> asked) {
  const DType dtype = asked.value_or(matrix.tensor_scale ? DType::kFloat32 : matrix.float_type());
  if (!IsWideFloat(dtype)) {
    return InvalidArgument("dtype is ", Name(dtype), "; use float16, bfloat16 or float32");
  }
  const QuantizedView w = matrix.View();
  ABSL_RETURN_IF_ERROR(ByteSize(dtype, Shape{w.n, w.k}).status());
  std::mutex mutex;
  int64_t row = w.n;
  ParallelFor(w.n, 8 * GroupCount(w.scheme, w.k), [&](int64_t begin, int64_t end) {
    int64_t n = begin;
    while (n < end && FirstOverflow(w, n, dtype) == w.k) ++n;
    const std::scoped_lock lock(mutex);
    if (n < end && n < row) row = n;
  });
  if (row == w.n) return dtype;

  const int64_t column = FirstOverflow(w, row, dtype);
  const float weight = DequantizedAt(w, row, column);
  if (IsFinite(weight)) {
    return InvalidArgument("dtype is ", Name(dtype), ", which weight [", row, ", ", column,
                           "] = ", weight, " overflows; use float32");
  }
  return InvalidArgument("scales make weight [", row, ", ", column, "] overflow the type that ",
                         Name(w.scheme.preset), " decodes in; use smaller or wider scales");
}

}  // namespace quantd
