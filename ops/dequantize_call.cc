#include "formats/parallel.h"
#include "formats/status.h"
#include "formats/validate.h"
#include "ops/quantize_call.h"

namespace quantd {
namespace {

// False for most rows, by their scales alone.
bool MayOverflow(const QuantizedView& w, int64_t n, DType dtype) {
  const ExtremeCodes codes = ExtremeCodesOf(w.scheme.preset, w.float_type);
  for (int64_t group = 0; group < GroupCount(w.scheme, w.k); ++group) {
    const GroupParams params = ParamsOf(w, n, group);
    for (const uint32_t code : {codes.least, codes.greatest}) {
      if (!IsFinite(RoundTo(dtype, Dequantized(w, n, code, params)))) return true;
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<DType> ChooseDequantizedType(const Quantized& matrix, std::optional<DType> asked) {
  const DType dtype = asked.value_or(matrix.tensor_scale ? DType::kFloat32 : matrix.weight_type());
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
