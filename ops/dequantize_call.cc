#include "formats/experts.h"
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

absl::Status CheckFits(const Quantized& matrix, int64_t expert, DType dtype) {
  const QuantizedView w = ExpertOf(matrix, expert).View();
  const std::optional<int64_t> found = FindFirst(
      w.n, 8 * GroupCount(w.scheme, w.k),
      [&](int64_t n) { return MayOverflow(w, n, dtype) && FindOverflow(w, n, dtype).has_value(); });
  if (!found) return absl::OkStatus();

  const int64_t row = *found;
  const int64_t column = FindOverflow(w, row, dtype).value_or(0);
  const float weight = DequantizedAt(w, row, column);
  const std::string position = PositionText(ShapeOf(matrix), (expert * w.n + row) * w.k + column);
  if (IsFinite(weight)) {
    return InvalidArgument("dtype is ", Name(dtype), ", which weight ", position, " = ", weight,
                           " overflows; use float32");
  }
  return InvalidArgument("scales make weight ", position, " overflow the type that ",
                         Name(w.scheme.preset), " decodes in; use smaller or wider scales");
}

}  // namespace

absl::StatusOr<DType> ChooseDequantizedType(const Quantized& matrix, std::optional<DType> asked) {
  const DType dtype = asked.value_or(matrix.tensor_scale ? DType::kFloat32 : matrix.weight_type());
  if (!IsWideFloat(dtype)) {
    return InvalidArgument("dtype is ", Name(dtype), "; use float16, bfloat16 or float32");
  }
  ABSL_RETURN_IF_ERROR(ByteSize(dtype, ShapeOf(matrix)).status());
  for (int64_t expert = 0; expert < MatrixCount(matrix); ++expert) {
    ABSL_RETURN_IF_ERROR(CheckFits(matrix, expert, dtype));
  }
  return dtype;
}

}  // namespace quantd
