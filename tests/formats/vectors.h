// The files of tests/data, found through $QUANTD_TEST_DATA.

#pragma once

#include <string>
#include <string_view>

#include "formats/layouts/layout.h"
#include "formats/safetensors.h"

namespace quantd::testing {

struct Vector {
  TensorMap tensors;
  SafetensorsMetadata metadata;

  // A tensor that is missing ends the test.
  const Tensor& operator[](std::string_view name) const;
  bool Has(std::string_view name) const { return tensors.contains(name); }
};

// `name` is such as "awq_g128". A file that is missing ends the test.
Vector LoadVector(std::string_view name);

}  // namespace quantd::testing
