// Element types, and access to single elements on host and GPU.

#pragma once

#include <cstdint>

#include "formats/host_device.h"
#include "formats/minifloat.h"

namespace quantd {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kE4m3,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
};

QUANTD_HD constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kInt16:
      return 2;
    default:
      return 1;
  }
}

// True for the three types that sources, activations, biases and results come in.
QUANTD_HD constexpr bool IsWideFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// NumPy's name for it, or ml_dtypes'.
constexpr const char* Name(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float8_e4m3fn", "int8",
                                    "uint8",   "int16",   "int32",    "int64"};
  return kNames[static_cast<int>(dtype)];
}

// The nearest value of a float type.
QUANTD_HD float RoundTo(DType dtype, float value) {
  switch (dtype) {
    case DType::kFloat16:
      return DecodeFloat16(EncodeFloat16(value));
    case DType::kBFloat16:
      return DecodeBFloat16(EncodeBFloat16(value));
    case DType::kE4m3:
      return DecodeE4m3(EncodeE4m3(value));
    default:
      return value;
  }
}

// Element `index` of an array of a float type, or of int8.
QUANTD_HD float LoadFloat(DType dtype, const void* data, int64_t index) {
  switch (dtype) {
    case DType::kFloat16:
      return DecodeFloat16(static_cast<const uint16_t*>(data)[index]);
    case DType::kBFloat16:
      return DecodeBFloat16(static_cast<const uint16_t*>(data)[index]);
    case DType::kE4m3:
      return DecodeE4m3(static_cast<const uint8_t*>(data)[index]);
    case DType::kInt8:
      return static_cast<const int8_t*>(data)[index];
    default:
      return static_cast<const float*>(data)[index];
  }
}

// Rounds `value` into an array of a float type. For int8 it must be whole and in range.
QUANTD_HD void StoreFloat(DType dtype, void* data, int64_t index, float value) {
  switch (dtype) {
    case DType::kFloat16:
      static_cast<uint16_t*>(data)[index] = EncodeFloat16(value);
      break;
    case DType::kBFloat16:
      static_cast<uint16_t*>(data)[index] = EncodeBFloat16(value);
      break;
    case DType::kE4m3:
      static_cast<uint8_t*>(data)[index] = EncodeE4m3(value);
      break;
    case DType::kInt8:
      static_cast<int8_t*>(data)[index] = static_cast<int8_t>(value);
      break;
    default:
      static_cast<float*>(data)[index] = value;
  }
}

// Element `index` of a run of 4-bit values, even ones in the low nibble.
QUANTD_HD uint8_t LoadNibble(const uint8_t* data, int64_t index) {
  return (data[index >> 1] >> (4 * (index & 1))) & 0xF;
}

}  // namespace quantd
