#include <array>

#include "formats/parallel.h"
#include "formats/status.h"
#include "formats/validate.h"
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

// False for most rows, by their scales alone.
bool MayOverflow(const QuantizedView& w, int64_t n, DType dtype) {
  for (int64_t group = 0; group < GroupCount(w.scheme, w.k); ++group) {
    const GroupParams params = ParamsOf(w, n, group);
    for (const uint32_t code : ExtremeCodes(w)) {
      if (!IsFinite(RoundTo(dtype, Dequantized(w, n, code, params)))) return true;
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<DType> PlanDequantize(const Quantized& matrix, std::optional<DType> asked) {
  const DType dtype = asked.value_or(matrix.tensor_scale ? DType::kFloat32 : matrix.float_type());
  if (!IsWideFloat(dtype)) {
    return InvalidArgument("dtype is ", Name(dtype), "; use float16, bfloat16 or float32");
  }
  const QuantizedView w = matrix.View();
  ABSL_RETURN_IF_ERROR(ByteSize(dtype, Shape{w.n, w.k}).status());
  const std::optional<int64_t> found = FindFirst(
      w.n, 8 * GroupCount(w.scheme, w.k),
      [&](int64_t n) { return MayOverflow(w, n, dtype) && FindOverflow(w, n, dtype).has_value(); });
  if (!found) return dtype;

  const int64_t row = *found;
  const int64_t column = FindOverflow(w, row, dtype).value_or(0);
  const float weight = DequantizedAt(w, row, column);
  if (IsFinite(weight)) {
    return InvalidArgument("dtype is ", Name(dtype), ", which weight [", row, ", ", column,
                           "] = ", weight, " overflows; use float32");
  }
  return InvalidArgument("scales make weight [", row, ", ", column, "] overflow the type that ",
                         Name(w.scheme.preset), " decodes in; use smaller or wider scales");
}

}  // namespace quantd
