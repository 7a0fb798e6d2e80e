#include "tests/support/matchers.h"

#include <cstring>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "formats/presets.h"

namespace quantd::testing {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

void FailUnlessOk(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                      std::initializer_list<std::string_view> words) {
  if (status.code() != code) return AssertionFailure() << "expected " << code << ", got " << status;
  for (const std::string_view word : words) {
    if (!absl::StrContains(status.message(), word)) {
      return AssertionFailure() << "\"" << word << "\" is missing from: " << status.message();
    }
  }
  return AssertionSuccess();
}

AssertionResult Refused(const absl::Status& status, std::initializer_list<std::string_view> words) {
  return Fails(status, absl::StatusCode::kInvalidArgument, words);
}

AssertionResult SameTensor(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return AssertionFailure() << "got " << actual.Describe() << ", expected "
                              << expected.Describe();
  }
  if (actual.size() == 0 || std::memcmp(actual.data(), expected.data(), actual.size_bytes()) == 0) {
    return AssertionSuccess();
  }
  const size_t width = SizeOf(actual.dtype());
  for (int64_t i = 0; i < actual.size(); ++i) {
    if (IsWideFloat(actual.dtype())) {
      const float a = actual.FloatAt(i);
      const float e = expected.FloatAt(i);
      if (a == e || (IsNan(a) && IsNan(e))) continue;
      return AssertionFailure() << "element " << i << " is " << a << ", expected " << e;
    }
    const std::string_view a(actual.data<char>() + i * width, width);
    const std::string_view e(expected.data<char>() + i * width, width);
    if (a == e) continue;
    return AssertionFailure() << "element " << i << " has the bytes " << absl::BytesToHexString(a)
                              << ", expected " << absl::BytesToHexString(e);
  }
  return AssertionSuccess();
}

AssertionResult SameMatrix(const Quantized& actual, const Quantized& expected) {
  if (actual.scheme != expected.scheme || actual.n != expected.n || actual.k != expected.k) {
    return AssertionFailure() << "got " << Describe(actual.scheme) << " " << actual.n << "x"
                              << actual.k << ", expected " << Describe(expected.scheme) << " "
                              << expected.n << "x" << expected.k;
  }
  if (actual.tensor_scale != expected.tensor_scale || actual.input_scale != expected.input_scale) {
    return AssertionFailure() << "tensor_scale or input_scale differs";
  }
  if (AssertionResult same = SameTensor(actual.codes, expected.codes); !same) {
    return same << " in codes";
  }
  for (const QuantizedField& field : kOptionalTensors) {
    const std::optional<Tensor>& a = actual.*field.member;
    const std::optional<Tensor>& e = expected.*field.member;
    if (a.has_value() != e.has_value()) return AssertionFailure() << "only one has " << field.name;
    if (!a || !e) continue;
    if (AssertionResult same = SameTensor(*a, *e); !same) return same << " in " << field.name;
  }
  return AssertionSuccess();
}

}  // namespace quantd::testing
