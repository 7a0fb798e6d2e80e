// AutoAWQ's GEMM layout and GPTQ's checkpoints. Both store W transposed, under the same names.

#include "formats/layouts/codec.h"
#include "formats/layouts/source.h"
#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

using enum DType;

Arrangement AwqCodes(const Quantized& m) {
  return Nibbles("qweight", kInt32, {m.k, m.n / 8}, m, m.k,
                 [rows = m.n](int64_t n, int64_t k) { return k * rows + Interleaved(n); });
}

Arrangement AwqZeros(const Quantized& m) {
  return ZeroWords("qzeros", {Groups(m), m.n / 8}, m, AwqCodes(m).index);
}

absl::Status PackAwq(const Quantized& m, TensorMap& out) {
  ABSL_ASSIGN_OR_RETURN(const Tensor zeros, ZerosOf(m));
  ABSL_RETURN_IF_ERROR(Put(AwqCodes(m), m.codes, out));
  ABSL_RETURN_IF_ERROR(Put(AwqZeros(m), zeros, out));
  return Put(ByGroup("scales", m.float_type(), m), *m.scales, out);
}

absl::StatusOr<Quantized> UnpackAwq(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor words, in.Peek("qweight", 2));
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Peek("scales", 2));
  ABSL_ASSIGN_OR_RETURN(const Preset preset,
                        in.PresetOfWords("qweight", words.dim(1), scales.dim(1)));
  ABSL_ASSIGN_OR_RETURN(Quantized m, in.Start(preset, scales.dim(1), words.dim(0), scales.dim(0)));
  ABSL_ASSIGN_OR_RETURN(m.scales, in.TakeByGroup("scales", m));
  ABSL_ASSIGN_OR_RETURN(m.zeros, in.Take(AwqZeros(m)));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(AwqCodes(m)));
  return m;
}

Arrangement GptqCodes(const Quantized& m) {
  const int64_t fields = WordCodes(m);
  return CodeWords("qweight", {m.k / fields, m.n}, m, m.k,
                   [rows = m.n, fields](int64_t n, int64_t k) {
                     return fields * (k / fields * rows + n) + k % fields;
                   });
}

Arrangement GptqZeros(const Quantized& m) {
  return ZeroWords("qzeros", {Groups(m), m.n / WordCodes(m)}, m,
                   [rows = m.n](int64_t n, int64_t group) { return group * rows + n; });
}

// Version 1 stores each zero point less one. Its writers subtract from the whole word, borrowing
// between fields, so only an addition to the whole word undoes it.
template <int kSign>
absl::StatusOr<Tensor> AddToEachField(const Quantized& m, const Tensor& words) {
  constexpr auto kSteps = static_cast<uint32_t>(kSign);
  if (WordCodes(m) == 4)
    return MapWords(words, [](uint32_t word) { return word + kSteps * 0x01010101; });
  return MapWords(words, [](uint32_t word) { return word + kSteps * 0x11111111; });
}

absl::Status CheckNoZeroIsZero(const Quantized& m) {
  if (!m.zeros) return absl::OkStatus();
  const auto* zeros = m.zeros->data<uint8_t>();
  const std::optional<int64_t> found =
      FindFirst(m.zeros->size(), 1, [zeros](int64_t i) { return zeros[i] == 0; });
  if (!found) return absl::OkStatus();
  return InvalidArgument("zeros", PositionText(m.zeros->shape(), *found),
                         " is 0, and it stores each zero point less one");
}

template <int kVersion>
absl::Status PackGptq(const Quantized& m, TensorMap& out) {
  ABSL_ASSIGN_OR_RETURN(const Tensor zeros, ZerosOf(m));
  ABSL_RETURN_IF_ERROR(Put(GptqCodes(m), m.codes, out));
  ABSL_RETURN_IF_ERROR(Put(GptqZeros(m), zeros, out));
  if constexpr (kVersion == 1) {
    ABSL_ASSIGN_OR_RETURN(out["qzeros"], AddToEachField<-1>(m, out["qzeros"]));
  }
  ABSL_ASSIGN_OR_RETURN(out["g_idx"], GroupIndexOf(m));
  return Put(ByGroup("scales", m.float_type(), m), *m.scales, out);
}

template <int kVersion>
absl::StatusOr<Quantized> UnpackGptq(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor words, in.Peek("qweight", 2));
  ABSL_ASSIGN_OR_RETURN(Tensor zeros, in.Peek("qzeros", 2));
  ABSL_ASSIGN_OR_RETURN(const Preset preset,
                        in.PresetOfWords("qzeros", zeros.dim(1), words.dim(1)));
  ABSL_ASSIGN_OR_RETURN(Quantized m, in.Start(preset, words.dim(1),
                                              32 / CodeBits(preset) * words.dim(0), zeros.dim(0)));
  ABSL_ASSIGN_OR_RETURN(m.scales, in.TakeByGroup("scales", m));
  ABSL_ASSIGN_OR_RETURN(zeros, in.Take("qzeros", {kInt32}, GptqZeros(m).shape));
  if constexpr (kVersion == 1) {
    ABSL_ASSIGN_OR_RETURN(zeros, AddToEachField<1>(m, zeros));
  }
  ABSL_ASSIGN_OR_RETURN(m.zeros, Gather(GptqZeros(m), zeros));
  if (in.Has("g_idx")) {
    ABSL_ASSIGN_OR_RETURN(m.g_idx, in.Take("g_idx", {kInt32}, {m.k}));
  }
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(GptqCodes(m)));
  return m;
}

}  // namespace

std::vector<Codec> AwqAndGptqCodecs() {
  const Capacity awq = {.preset = Preset::kW4a16, .multiples = {{8, 1}}, .asymmetric = true};
  const Capacity v2 = {.preset = Preset::kW4a16,
                       .multiples = {{8, 8}},
                       .short_group = true,
                       .asymmetric = true,
                       .act_order = true};
  Capacity v1 = v2;
  v1.check = CheckNoZeroIsZero;
  return {{"awq", {awq}, PackAwq, UnpackAwq},
          {"gptq", {v1, WithEightBits(v1)}, PackGptq<1>, UnpackGptq<1>},
          {"gptq_v2", {v2, WithEightBits(v2)}, PackGptq<2>, UnpackGptq<2>}};
}

}  // namespace quantd::layouts
