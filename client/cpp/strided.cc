#include "client/cpp/strided.h"

#include <cstddef>
#include <cstring>

#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd::client {

absl::StatusOr<Tensor> FromStrided(DType dtype, const Shape& shape, const void* first,
                                   const std::vector<int64_t>& byte_strides) {
  if (byte_strides.size() != shape.size()) {
    return InvalidArgument("byte_strides is ", ShapeText(byte_strides), ", but shape is ",
                           ShapeText(shape), "; give one stride for each extent");
  }
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, shape));
  if (tensor.size() == 0) return tensor;

  // The innermost axes that lie in order make a run, which is copied at once.
  int64_t run_bytes = SizeOf(dtype);
  size_t outer_axes = shape.size();
  while (outer_axes > 0 && byte_strides[outer_axes - 1] == run_bytes) {
    run_bytes *= shape[--outer_axes];
  }
  const auto copy_runs = [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      int64_t offset = 0;
      int64_t rest = run;
      for (size_t axis = outer_axes; axis-- > 0; rest /= shape[axis]) {
        offset += rest % shape[axis] * byte_strides[axis];
      }
      std::memcpy(tensor.mutable_data<std::byte>() + run * run_bytes,
                  static_cast<const std::byte*>(first) + offset, run_bytes);
    }
  };
  ParallelFor(tensor.size_bytes() / run_bytes, run_bytes, copy_runs);
  return tensor;
}

}  // namespace quantd::client
