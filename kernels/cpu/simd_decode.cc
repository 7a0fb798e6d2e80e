#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_decode.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

template <DType kType>
void WidenAs(const void* HWY_RESTRICT data, int64_t first, int64_t count, float* HWY_RESTRICT out) {
  int64_t i = 0;
  if constexpr (kType == DType::kFloat16) {
    for (; i + kLanes <= count; i += kLanes) {
      hn::StoreU(LoadWidened<kType>(static_cast<const uint16_t*>(data) + first + i), Floats(),
                 out + i);
    }
  }
  for (; i < count; ++i) out[i] = LoadFloat(kType, data, first + i);
}

HWY_FLATTEN void Widen(DType dtype, const void* data, int64_t first, int64_t count, float* out) {
  using enum DType;
  if (dtype == kFloat16) return WidenAs<kFloat16>(data, first, count, out);
  if (dtype == kBFloat16) return WidenAs<kBFloat16>(data, first, count, out);
  if (dtype == kE4m3) return WidenAs<kE4m3>(data, first, count, out);
  std::copy_n(static_cast<const float*>(data) + first, count, out);
}

template <DType kType>
void NarrowAs(const float* HWY_RESTRICT values, int64_t count, void* HWY_RESTRICT data,
              int64_t first) {
  int64_t i = 0;
  if constexpr (kType == DType::kFloat16 && kConvertsHalves) {
    const hn::CappedTag<float, kStripRows> d;  // A GEMM brings no more at a time.
    const hn::Rebind<uint16_t, decltype(d)> bits;
    for (; i + kStripRows <= count; i += kStripRows) {
      const auto halves =
          hn::DemoteTo(hn::Rebind<hwy::float16_t, decltype(d)>(), hn::LoadU(d, values + i));
      hn::StoreU(hn::BitCast(bits, halves), bits, static_cast<uint16_t*>(data) + first + i);
    }
  }
  for (; i < count; ++i) StoreFloat(kType, data, first + i, values[i]);
}

HWY_FLATTEN void Narrow(const float* values, int64_t count, DType dtype, void* data,
                        int64_t first) {
  if (dtype == DType::kFloat16) return NarrowAs<DType::kFloat16>(values, count, data, first);
  if (dtype == DType::kBFloat16) return NarrowAs<DType::kBFloat16>(values, count, data, first);
  std::copy_n(values, count, static_cast<float*>(data) + first);
}

// A vector of a group's table, for the codes from `first` on.
template <DType kType>
HWY_INLINE Vec ScaleLevels(int64_t first, const GroupParams& params) {
  const Floats d;
  return ScaleCodes<kType>(hn::Iota(d, first), hn::Set(d, params.scale), hn::Set(d, params.zero));
}

template <Preset kPreset, DType kType, auto kWeight = Dequantized>
void BuildTablesAs(QuantizedView w, int64_t n, int64_t first_group, int64_t count,
                   float* HWY_RESTRICT tables) {
  w.scheme.preset = kPreset;
  w.float_type = kType;
  for (int64_t group = first_group; group < first_group + count; ++group, tables += kTableSize) {
    const GroupParams params = ParamsOf(w, n, group);
    if constexpr (kPreset == Preset::kW4a16) {
      for (int64_t code = 0; code < kTableSize; code += kLanes) {
        hn::StoreU(ScaleLevels<kType>(code, params), Floats(), tables + code);
      }
      continue;
    }
#pragma GCC unroll 1  // Unrolled, it would not be vectorized.
    for (int code = 0; code < kTableSize; ++code) tables[code] = kWeight(w, n, code, params);
  }
}

// As EffectiveWeight for w4afp8, which no compiler vectorizes.
void BuildE4m3Tables(QuantizedView w, int64_t n, int64_t first_group, int64_t count,
                     float* HWY_RESTRICT tables) {
  using enum DType;
  const Floats d;
  const Vec tensor_scale = hn::Set(d, w.tensor_scale.value);
  const auto scaled = [&](Vec values) {
    return w.tensor_scale.divides ? hn::Div(values, tensor_scale) : hn::Mul(values, tensor_scale);
  };
  w.float_type = kFloat16;
  for (int64_t group = first_group; group < first_group + count; ++group, tables += kTableSize) {
    const GroupParams params = ParamsOf(w, n, group);
    for (int64_t code = 0; code < kTableSize; code += kLanes) {
      Vec halves = ScaleLevels<kFloat16>(code, params);
      if (params.offset != 0) {
        halves = RoundLanes<kFloat16>(hn::Add(halves, hn::Set(d, params.offset)));
      }
      const Vec dequantized = scaled(halves);
      const Vec rounded = scaled(RoundLanes<kE4m3>(halves));
      hn::StoreU(hn::IfThenElse(hn::IsFinite(dequantized), rounded, dequantized), d, tables + code);
    }
  }
}

HWY_FLATTEN void BuildTables(const QuantizedView& w, WeightMeaning meaning, int64_t n,
                             int64_t first_group, int64_t count, float* tables) {
  using enum DType;
  using enum Preset;
  const bool rounds = meaning == WeightMeaning::kEffective && GemmRoundsWeights(w.scheme);
  if (rounds && w.scheme.preset == kW4a8) {
    BuildTablesAs<kW4a8, kFloat16, EffectiveWeight>(w, n, first_group, count, tables);
  } else if (rounds) {
    BuildE4m3Tables(w, n, first_group, count, tables);
  } else if (w.scheme.preset == kW4a8) {
    BuildTablesAs<kW4a8, kFloat16>(w, n, first_group, count, tables);
  } else if (w.scheme.preset == kW4afp8) {
    BuildTablesAs<kW4afp8, kFloat16>(w, n, first_group, count, tables);
  } else if (IsMxfp4(w.scheme.preset)) {
    BuildTablesAs<kMxfp4, kUInt8>(w, n, first_group, count, tables);
  } else if (w.float_type == kE4m3) {
    BuildTablesAs<kNvfp4, kE4m3>(w, n, first_group, count, tables);
  } else if (w.float_type == kFloat16) {
    BuildTablesAs<kW4a16, kFloat16>(w, n, first_group, count, tables);
  } else if (w.float_type == kBFloat16) {
    BuildTablesAs<kW4a16, kBFloat16>(w, n, first_group, count, tables);
  } else {
    BuildTablesAs<kW4a16, kFloat32>(w, n, first_group, count, tables);
  }
}

HWY_FLATTEN void UnpackNibbles(const uint8_t* HWY_RESTRICT packed, int64_t count,
                               uint8_t* HWY_RESTRICT codes) {
  for (int64_t i = 0; i < CeilDiv(count, 2); ++i) {
    codes[2 * i] = LoadNibble(packed + i, 0);
    codes[2 * i + 1] = LoadNibble(packed + i, 1);
  }
}

void LookUp(const float* HWY_RESTRICT tables, int64_t group_size, const uint8_t* HWY_RESTRICT codes,
            int64_t count, float* HWY_RESTRICT out) {
  const Floats d;
  const hn::Rebind<uint8_t, Floats> bytes;
  const hn::RebindToSigned<Floats> ints;
  for (int64_t start = 0; start < count; start += group_size, tables += kTableSize) {
    const int64_t end = RoundUp(std::min(start + group_size, count), kMaxLanes);
    for (int64_t i = start; i < end; i += kLanes) {
      const auto indices = hn::PromoteTo(ints, hn::LoadU(bytes, codes + i));
      hn::StoreU(LookUpLanes(d, tables, indices), d, out + i);
    }
  }
}

template <DType kType>
void DequantizeInt8As(QuantizedView w, int64_t n, int64_t first, int64_t count,
                      float* HWY_RESTRICT out) {
  w.scheme.preset = Preset::kW8a8;
  w.float_type = kType;
  const GroupParams params = ParamsOf(w, n, 0);
  const uint8_t* HWY_RESTRICT codes = static_cast<const uint8_t*>(w.codes) + first;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vec scaled =
        hn::Mul(LoadWidened<DType::kInt8>(codes + i), hn::Set(Floats(), params.scale));
    hn::StoreU(RoundLanes<kType>(scaled), Floats(), out + i);
  }
  for (; i < count; ++i) out[i] = Dequantized(w, n, codes[i], params);
}

HWY_FLATTEN void DecodeWideCodes(const QuantizedView& w, int64_t n, int64_t first, int64_t count,
                                 float* out) {
  using enum DType;
  if (w.scheme.preset == Preset::kW16a16) return Widen(w.float_type, w.codes, first, count, out);
  if (w.float_type == kFloat16) return DequantizeInt8As<kFloat16>(w, n, first, count, out);
  if (w.float_type == kBFloat16) return DequantizeInt8As<kBFloat16>(w, n, first, count, out);
  DequantizeInt8As<kFloat32>(w, n, first, count, out);
}

template <DType kType>
void DecodeBytesAs(const QuantizedView& w, int64_t n, int64_t first, const uint8_t* codes,
                   int64_t count, float* out) {
  const Floats d;
  const int64_t size = w.scheme.grouped() ? w.scheme.group_size : count;
  for (int64_t start = 0, group = GroupOf(w, first); start < count; start += size, ++group) {
    const GroupParams params = ParamsOf(w, n, group);
    for (int64_t i = start; i < std::min(start + size, count); i += kLanes) {
      const Vec weights = ScaleBytes<kType>(codes + i, hn::Set(d, params.scale),
                                            hn::Set(d, params.zero), count - i);
      hn::StoreU(weights, d, out + i);
    }
  }
}

void DecodeBytes(const QuantizedView& w, int64_t n, int64_t first, const uint8_t* codes,
                 int64_t count, float* out) {
  using enum DType;
  if (w.scheme.preset == Preset::kFp8) return DecodeBytesAs<kE4m3>(w, n, first, codes, count, out);
  if (w.float_type == kFloat16) return DecodeBytesAs<kFloat16>(w, n, first, codes, count, out);
  if (w.float_type == kBFloat16) return DecodeBytesAs<kBFloat16>(w, n, first, codes, count, out);
  DecodeBytesAs<kFloat32>(w, n, first, codes, count, out);
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(TargetName);
std::string_view SimdName() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

HWY_EXPORT(Widen);
void Widen(DType dtype, const void* data, int64_t first, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(Widen)(dtype, data, first, count, out);
}

HWY_EXPORT(Narrow);
void Narrow(const float* values, int64_t count, DType dtype, void* data, int64_t first) {
  HWY_DYNAMIC_DISPATCH(Narrow)(values, count, dtype, data, first);
}

HWY_EXPORT(BuildTables);
void BuildTables(const QuantizedView& w, WeightMeaning meaning, int64_t n, int64_t first_group,
                 int64_t count, float* tables) {
  HWY_DYNAMIC_DISPATCH(BuildTables)(w, meaning, n, first_group, count, tables);
}

HWY_EXPORT(UnpackNibbles);
void UnpackNibbles(const uint8_t* packed, int64_t count, uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(UnpackNibbles)(packed, count, codes);
}

HWY_EXPORT(LookUp);
void LookUp(const float* tables, int64_t group_size, const uint8_t* codes, int64_t count,
            float* out) {
  HWY_DYNAMIC_DISPATCH(LookUp)(tables, group_size, codes, count, out);
}

HWY_EXPORT(DecodeWideCodes);
void DecodeWideCodes(const QuantizedView& w, int64_t n, int64_t first, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(DecodeWideCodes)(w, n, first, count, out);
}

HWY_EXPORT(DecodeBytes);
void DecodeBytes(const QuantizedView& w, int64_t n, int64_t first, const uint8_t* codes,
                 int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(DecodeBytes)(w, n, first, codes, count, out);
}

}  // namespace quantd::cpu
#endif
