// What the tests of the GEMM kernels share.

#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "devices/device.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/random.h"
#include "tests/support/matchers.h"

namespace quantd::testing {

using reference::EveryMatrixKind;
using reference::MatrixKind;

Quantized MatrixOf(const MatrixKind& kind, int64_t n, int64_t k);
Tensor Gaussian(DType dtype, Shape shape, float deviation = 1);
// Element [row, column] is value(row, column).
Tensor Filled(DType dtype, int64_t rows, int64_t columns,
              const std::function<float(int64_t, int64_t)>& value);
// A copy of some rows of a matrix.
Tensor Rows(const Tensor& tensor, int64_t first, int64_t count);

// A matrix on a device.
class Resident {
 public:
  Resident(Device& device, Quantized matrix, const std::optional<Tensor>& bias = std::nullopt);

  const Quantized& matrix() const { return matrix_; }
  // Of the latest call.
  const Trace& trace() const { return trace_; }
  const std::string& kernel() const { return trace_.kernel; }

  Tensor Times(const Tensor& x, const GemmOptions& options = {});
  // Multiplies, and compares with the reference: every element, or a sample of them if they are
  // many.
  ::testing::AssertionResult IsRight(const Tensor& x, const GemmOptions& options = {},
                                     int64_t least_elements = 1);

 private:
  Device& device_;
  Quantized matrix_;
  Trace trace_;
  std::unique_ptr<ResidentWeight> weight_;
};

}  // namespace quantd::testing
