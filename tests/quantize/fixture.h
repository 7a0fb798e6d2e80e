// Sources, requests and one-line calls for the tests of Quantize and Dequantize.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "devices/device.h"
#include "tests/support/devices.h"
#include "tests/support/matchers.h"

namespace quantd::testing {

// The matrix of value(row, column), filled row by row.
Tensor MatrixOf(DType dtype, int64_t n, int64_t k,
                const std::function<float(int64_t, int64_t)>& value);
Tensor ConstantMatrix(DType dtype, int64_t n, int64_t k, float value);
// Always the same draws, times `sigma`.
Tensor GaussianMatrix(DType dtype, int64_t n, int64_t k, float sigma = 1);
// A float32 matrix of one row, which starts with `values` and goes on with zeros.
Tensor RowOf(const std::vector<float>& values, int64_t k);
Tensor Int32s(const std::vector<int32_t>& values);

// Float32 inputs [rows, k] whose columns differ in size and resemble their neighbours.
Tensor CorrelatedInputs(int64_t rows, int64_t k);
Tensor HessianOf(const Tensor& inputs);

// Every dense scheme, per channel and in groups, with and without zero points.
std::vector<SchemeSpec> DenseSchemes();

absl::StatusOr<std::vector<QuantizeResult>> TryQuantize(Device& device, std::vector<Tensor> sources,
                                                        const QuantizeOptions& options);
// These end the test on a failure, and on a matrix that is not valid.
QuantizeResult QuantizeOn(Device& device, const Tensor& source, const QuantizeOptions& options);
Tensor DequantizeOn(Device& device, const Quantized& matrix, DType dtype = DType::kFloat32);
Tensor GemmOn(Device& device, const Quantized& matrix, const GemmCall& call);

class QuantizeTest : public DeviceTest {};

}  // namespace quantd::testing
