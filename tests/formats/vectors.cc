#include "tests/formats/vectors.h"

#include <cstdlib>
#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace quantd::testing {
namespace {

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

}  // namespace

const Tensor& Vector::operator[](std::string_view name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw std::runtime_error(absl::StrCat("the vector lacks ", name));
  return found->second;
}

Vector LoadVector(std::string_view name) {
  const char* directory = std::getenv("QUANTD_TEST_DATA");
  if (directory == nullptr) throw std::runtime_error("set QUANTD_TEST_DATA to tests/data");
  const SafetensorsReader reader =
      ValueOrThrow(SafetensorsReader::Open(absl::StrCat(directory, "/", name, ".safetensors")));
  Vector vector{.metadata = reader.metadata()};
  for (const auto& [key, entry] : reader.entries()) {
    vector.tensors[key] = ValueOrThrow(reader.Read(key));
  }
  return vector;
}

}  // namespace quantd::testing
