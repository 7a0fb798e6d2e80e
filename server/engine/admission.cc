#include "server/engine/admission.h"

#include <algorithm>
#include <string>

#include "formats/presets.h"
#include "formats/status.h"

namespace quantd::engine {

void Count(const Quantized& matrix, int64_t rows, Call& call) {
  RunInfo& run = call.run();
  if (run.scheme.empty()) run.scheme = Name(matrix.scheme.preset);
  run.work += static_cast<double>(rows) * static_cast<double>(matrix.n * matrix.k);
}

absl::Status AdmitResult(const Limits& limits, std::string_view field, DType dtype,
                         const Shape& shape, bool with_indices, Call& call) {
  ABSL_ASSIGN_OR_RETURN(int64_t bytes, ByteSize(dtype, shape));
  int64_t elements = bytes / SizeOf(dtype);
  if (with_indices) {
    bytes += elements * SizeOf(DType::kInt64);
    elements *= 2;
  }
  if (bytes > std::min(limits.max_tensor_bytes, limits.max_output_bytes)) {
    const std::string what = absl::StrCat(field, ", ", Name(dtype), " ", ShapeText(shape),
                                          with_indices ? " with its indices," : ",");
    ABSL_RETURN_IF_ERROR(limits.CheckTensor(what, bytes));
    return limits.CheckOutput(what, bytes);
  }
  return call.ExpectResult(elements, bytes);
}

}  // namespace quantd::engine
