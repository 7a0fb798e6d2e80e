// What the numbers of a quantized matrix mean: the presets, and the choices that each leaves open.

#pragma once

#include <cstdint>

#include "formats/host_device.h"

namespace quantd {

enum class Preset : uint8_t {
  kW4a16,
  kW4a8,
  kW4afp8,
  kNvfp4,
  kNvfp4a16,
  kW8a8,
  kW16a16,
  kW8a16,
  kFp8,
  kMxfp4,
  kMxfp4afp8,
};
// kHalf is fp16 or bf16.
enum class CodeType : uint8_t { kInt4, kE2m1, kInt8, kHalf, kUInt8, kE4m3 };
enum class ActivationType : uint8_t { kFloat, kInt8, kE4m3, kNvfp4 };
enum class Sparsity : uint8_t { kDense, kTwoOfFour, kBlock };

// Of a matrix and of activations, so that kernels can count rows, padding included, in 32 bits.
inline constexpr int64_t kMaxRows = int64_t{1} << 30;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kPerChannel = -1;
inline constexpr int kPerTensor = -2;
inline constexpr int kNvfp4GroupSize = 16;
inline constexpr int kMxfp4GroupSize = 32;
// A group of fp8 is a square block of this side.
inline constexpr int kFp8BlockShift = 7;
inline constexpr int kFp8BlockSize = 1 << kFp8BlockShift;

// A scheme in its one canonical spelling; ResolveScheme in presets.h makes it from a request.
struct Scheme {
  Preset preset = Preset::kW4a16;
  // kPerChannel, kPerTensor, or a power of two, which for integer codes is below K.
  int group_size = kPerChannel;
  bool symmetric = true;  // False exactly if the matrix has zeros or offsets.
  Sparsity sparsity = Sparsity::kDense;
  int block_size = 0;  // 0 unless sparsity is kBlock.
  // For mxfp4afp8: kFp8BlockSize if so many inputs of a token share a scale, and 0 if all do.
  int input_group_size = 0;

  QUANTD_HD constexpr bool grouped() const { return group_size > 0; }
  bool operator==(const Scheme&) const = default;
};

enum class Presence : uint8_t { kNever, kOptional, kAlways };

// What sets a preset apart. Its name and the choices that it offers are in presets.cc.
struct PresetTraits {
  CodeType codes;
  ActivationType activations;
  Presence tensor_scale = Presence::kNever;
  bool has_zero_points = false;  // Whether it may have them, and act-order.
};

// No switch over these enums has a `default`, so the compiler lists what a new value must decide.
QUANTD_HD constexpr PresetTraits TraitsOf(Preset preset) {
  using enum Presence;
  switch (preset) {
    case Preset::kW4a16:
      return {CodeType::kInt4, ActivationType::kFloat, kNever, /*has_zero_points=*/true};
    case Preset::kW4a8:
      return {CodeType::kInt4, ActivationType::kInt8};
    case Preset::kW4afp8:
      return {CodeType::kInt4, ActivationType::kE4m3, kOptional};
    case Preset::kNvfp4:
      return {CodeType::kE2m1, ActivationType::kNvfp4, kAlways};
    case Preset::kNvfp4a16:
      return {CodeType::kE2m1, ActivationType::kFloat, kAlways};
    case Preset::kW8a8:
      return {CodeType::kInt8, ActivationType::kInt8};
    case Preset::kW16a16:
      return {CodeType::kHalf, ActivationType::kFloat};
    case Preset::kW8a16:
      return {CodeType::kUInt8, ActivationType::kFloat, kNever, /*has_zero_points=*/true};
    case Preset::kFp8:
      return {CodeType::kE4m3, ActivationType::kE4m3};
    case Preset::kMxfp4:
      return {CodeType::kE2m1, ActivationType::kFloat};
    case Preset::kMxfp4afp8:
      return {CodeType::kE2m1, ActivationType::kE4m3};
  }
  __builtin_unreachable();
}

QUANTD_HD constexpr CodeType CodeTypeOf(Preset preset) { return TraitsOf(preset).codes; }

QUANTD_HD constexpr ActivationType ActivationTypeOf(Preset preset) {
  return TraitsOf(preset).activations;
}

QUANTD_HD constexpr int CodeBits(Preset preset) {
  switch (CodeTypeOf(preset)) {
    case CodeType::kInt4:
    case CodeType::kE2m1:
      return 4;
    case CodeType::kInt8:
    case CodeType::kUInt8:
    case CodeType::kE4m3:
      return 8;
    case CodeType::kHalf:
      return 16;
  }
  __builtin_unreachable();
}

QUANTD_HD constexpr bool IsNvfp4(Preset preset) {
  return preset == Preset::kNvfp4 || preset == Preset::kNvfp4a16;
}

QUANTD_HD constexpr bool IsMxfp4(Preset preset) {
  return preset == Preset::kMxfp4 || preset == Preset::kMxfp4afp8;
}

// Whether by default each kFp8BlockSize inputs of a token have a scale of their own.
QUANTD_HD constexpr bool ScalesInputsInSpans(const Scheme& scheme) {
  return scheme.input_group_size != 0 || (scheme.preset == Preset::kFp8 && scheme.grouped());
}

QUANTD_HD constexpr bool IsWeightOnlyInteger(Preset preset) {
  return TraitsOf(preset).has_zero_points;
}

// The number of groups in a row of `k` weights.
QUANTD_HD constexpr int64_t GroupCount(const Scheme& scheme, int64_t k) {
  return scheme.grouped() ? CeilDiv(k, scheme.group_size) : 1;
}

// Row n of a matrix takes row n >> ScaleRowShift of its scales.
QUANTD_HD constexpr int ScaleRowShift(const Scheme& scheme) {
  if (scheme.group_size == kPerTensor) return 31;  // Past kMaxRows.
  return scheme.preset == Preset::kFp8 && scheme.grouped() ? kFp8BlockShift : 0;
}

// One factor for a whole tensor, with its convention.
struct TensorScale {
  float value = 1;
  bool divides = false;

  QUANTD_HD float Apply(float x) const { return divides ? x / value : x * value; }
  bool operator==(const TensorScale&) const = default;
};

}  // namespace quantd
