// The weights of FastDeploy's scaled_gemm_f8_i4_f16: CUTLASS's order for 8-bit activations on sm89.

#include <algorithm>
#include <cmath>

#include "formats/layouts/codec.h"
#include "formats/layouts/source.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

using enum DType;

constexpr int kGroupSize = 128;

// Each pair of outputs takes turns, 128 inputs at a time. Within 32 inputs, the runs of 4 from the
// two halves alternate.
constexpr int64_t CodeIndex(int64_t columns, int64_t n, int64_t k) {
  const int64_t place = k % 128 / 32 * 32 + 8 * (k % 16 / 4) + 4 * (k % 32 / 16) + k % 4;
  return n / 2 * 2 * columns + k / 128 * 256 + n % 2 * 128 + Interleaved(place);
}

Arrangement FastDeployCodes(const Quantized& m) {
  return Nibbles("qweight", kInt8, {m.n / 2, m.k}, m, m.k,
                 [columns = m.k](int64_t n, int64_t k) { return CodeIndex(columns, n, k); });
}

Arrangement Scales(const Quantized& m) { return ByGroup("scale", kFloat16, m); }
Arrangement Offsets(const Quantized& m) { return ByGroup("zero_points", kFloat16, m); }

// The op reads offsets only for groups of 128, which a whole row is when K = 128.
bool IsGrouped(const Quantized& m) {
  return m.scheme.group_size == kGroupSize || (m.offsets && m.k == kGroupSize);
}

absl::Status CheckOffsets(const Quantized& m) {
  Quantized reduced = m;
  DropNeutralZeros(reduced);
  if (!reduced.offsets || IsGrouped(m)) return absl::OkStatus();
  return InvalidArgument("it has offsets only for groups of 128, and not per channel");
}

absl::Status PackFastDeploy(const Quantized& m, TensorMap& out) {
  ABSL_RETURN_IF_ERROR(Put(FastDeployCodes(m), m.codes, out));
  ABSL_RETURN_IF_ERROR(
      PutScalar("out_scale", {1}, m.tensor_scale.value_or(TensorScale{}).value, out));
  if (!IsGrouped(m)) {
    out["scale"] = m.scales->Reshaped({m.n});
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(Put(Scales(m), *m.scales, out));
  if (m.offsets) return Put(Offsets(m), *m.offsets, out);
  ABSL_ASSIGN_OR_RETURN(out["zero_points"], Tensor::Zeros(kFloat16, Offsets(m).shape));
  return absl::OkStatus();
}

// For bfloat16 output the op demands scales of that type, and still reads their bits as float16. So
// FastDeploy's layers and its test relabel float16 ones, while its quantizer can also round to
// bfloat16. Relabelled, a usual scale of 64 reads as 2^41, and one of 0.01 as 2^-61.
bool AreRelabelled(const Tensor& scales) {
  if (scales.dtype() != kBFloat16) return false;
  float largest = 0;
  for (int64_t i = 0; i < scales.size(); ++i) {
    largest = std::max(largest, std::abs(scales.FloatAt(i)));
  }
  return largest > 448 || largest < 0x1p-24F;
}

absl::StatusOr<Tensor> TakeHalves(Source& in, const Arrangement& arrangement, bool relabelled) {
  ABSL_ASSIGN_OR_RETURN(const Tensor given,
                        in.Take(arrangement.name, {kFloat16, kBFloat16}, arrangement.shape));
  if (given.dtype() == kBFloat16) {
    in.Note(absl::StrCat("the ", relabelled ? "bits" : "values", " of the bfloat16 ",
                         arrangement.name, " were taken as float16"));
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor halves, relabelled
                                                 ? Reinterpret(given, kFloat16, arrangement.shape)
                                                 : given.Cast(kFloat16));
  return Gather(arrangement, halves);
}

absl::StatusOr<Quantized> UnpackFastDeploy(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor bytes, in.Peek("qweight", 2));
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Peek("scale"));
  const int64_t n = 2 * bytes.dim(0);
  ABSL_ASSIGN_OR_RETURN(Quantized m,
                        in.Start(Preset::kW4afp8, n, bytes.dim(1), CeilDiv(scales.size(), n)));
  const bool relabelled = AreRelabelled(scales);
  ABSL_ASSIGN_OR_RETURN(m.scales, TakeHalves(in, Scales(m), relabelled));
  const bool said_grouped = in.hint().group_size == kGroupSize || in.hint().symmetric == false ||
                            (scales.rank() == 2 && in.hint().group_size == 0);
  if (in.Has("zero_points") && (Groups(m) > 1 || (m.k == kGroupSize && said_grouped))) {
    ABSL_ASSIGN_OR_RETURN(m.offsets, TakeHalves(in, Offsets(m), relabelled));
  }
  if (in.Has("out_scale")) {
    ABSL_ASSIGN_OR_RETURN(const TensorScale scale, in.TakeScale("out_scale", /*divides=*/false));
    if (scale != TensorScale{}) m.tensor_scale = scale;
  }
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(FastDeployCodes(m)));
  return m;
}

}  // namespace

std::vector<Codec> FastDeployCodecs() {
  const Capacity capacity = {.preset = Preset::kW4afp8,
                             .multiples = {{64, 128}},
                             .asymmetric = true,
                             .check = CheckOffsets};
  return {{"fastdeploy", {capacity}, PackFastDeploy, UnpackFastDeploy}};
}

}  // namespace quantd::layouts
