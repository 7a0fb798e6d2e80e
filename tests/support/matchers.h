// Assertions on statuses, tensors and matrices.

#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd::testing {

// The value of an operation that the test expects to succeed. A failure ends that test.
void FailUnlessOk(const absl::Status& status);
template <typename T>
T Ok(absl::StatusOr<T> result) {
  FailUnlessOk(result.status());
  return *std::move(result);
}

// That `status` has `code` and a message that holds each of `words`.
::testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                 std::initializer_list<std::string_view> words = {});
// The same for InvalidArgument.
::testing::AssertionResult Refused(const absl::Status& status,
                                   std::initializer_list<std::string_view> words);

// The same type, shape and elements. Wide floats compare by value, so +0 equals -0, and NaN equals
// NaN; all other types byte for byte.
::testing::AssertionResult SameTensor(const Tensor& actual, const Tensor& expected);
::testing::AssertionResult SameMatrix(const Quantized& actual, const Quantized& expected);

}  // namespace quantd::testing
