// Marlin, the two forms that vLLM repacks GPTQ and AWQ checkpoints into, and Marlin-QQQ.

#include "formats/layouts/marlin.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "formats/layouts/codec.h"
#include "formats/layouts/source.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

using enum DType;

auto ScaleOrder(const Quantized& m) {
  return m.scheme.group_size == kPerChannel ? ChannelScaleOrder : GroupedScaleOrder;
}

Arrangement DenseCodes(std::string_view name, const Quantized& m) {
  return MarlinCodes(name, MarlinTile::kDense, m, m.k);
}

absl::Status PutCodesAndScales(const Arrangement& codes, std::string_view scales,
                               const Quantized& m, TensorMap& out) {
  ABSL_RETURN_IF_ERROR(Put(codes, m.codes, out));
  return Put(ByGroup(scales, m.float_type(), m, ScaleOrder(m)), *m.scales, out);
}

// A matrix that has only its scales.
absl::StatusOr<Quantized> StartWithScales(Source& in, std::string_view codes_name,
                                          std::string_view scales_name) {
  ABSL_ASSIGN_OR_RETURN(Quantized m,
                        StartFromTiles(in, codes_name, scales_name, /*inputs_per_tile=*/16));
  ABSL_ASSIGN_OR_RETURN(m.scales, in.TakeByGroup(scales_name, m, ScaleOrder(m)));
  return m;
}

absl::Status PackMarlin(const Quantized& m, TensorMap& out) {
  return PutCodesAndScales(DenseCodes("B", m), "s", m, out);
}

absl::StatusOr<Quantized> UnpackMarlin(Source& in) {
  ABSL_ASSIGN_OR_RETURN(Quantized m, StartWithScales(in, "B", "s"));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(DenseCodes("B", m)));
  return m;
}

// Zero points take the grouped order even per channel.
Arrangement AwqMarlinZeros(const Quantized& m) {
  return ZeroWords("qzeros", {Groups(m), m.n / 8}, m, [rows = m.n](int64_t n, int64_t group) {
    return group * rows + Interleaved(GroupedScaleOrder(n));
  });
}

absl::Status PackAwqMarlin(const Quantized& m, TensorMap& out) {
  ABSL_ASSIGN_OR_RETURN(const Tensor zeros, ZerosOf(m));
  ABSL_RETURN_IF_ERROR(Put(AwqMarlinZeros(m), zeros, out));
  return PutCodesAndScales(DenseCodes("qweight", m), "scales", m, out);
}

absl::StatusOr<Quantized> UnpackAwqMarlin(Source& in) {
  ABSL_ASSIGN_OR_RETURN(Quantized m, StartWithScales(in, "qweight", "scales"));
  ABSL_ASSIGN_OR_RETURN(m.zeros, in.Take(AwqMarlinZeros(m)));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(DenseCodes("qweight", m)));
  return m;
}

// With act-order the inputs are stored sorted by group: place i holds input perm[i].
absl::StatusOr<std::vector<int32_t>> PlacesOfInputs(const Tensor& perm) {
  std::vector<int32_t> places(perm.size(), -1);
  for (int32_t i = 0; i < perm.size(); ++i) {
    const int32_t k = perm.data<int32_t>()[i];
    if (k < 0 || k >= perm.size() || places[k] >= 0) {
      return InvalidArgument("tensors[\"perm\"][", i, "] is ", k, "; it must hold each of 0 to ",
                             perm.size() - 1, " once");
    }
    places[k] = i;
  }
  return places;
}

// Valid as long as `places` is.
Arrangement SortedCodes(const Quantized& m, std::span<const int32_t> places) {
  Arrangement codes = DenseCodes("qweight", m);
  codes.index = [places, index = codes.index](int64_t n, int64_t k) { return index(n, places[k]); };
  return codes;
}

absl::StatusOr<Tensor> IdentityPermutation(int64_t size) {
  ABSL_ASSIGN_OR_RETURN(Tensor perm, Tensor::Zeros(kInt32, {size}));
  std::iota(perm.mutable_data<int32_t>(), perm.mutable_data<int32_t>() + size, 0);
  return perm;
}

absl::Status PackGptqMarlin(const Quantized& m, TensorMap& out) {
  if (!m.g_idx) return PutCodesAndScales(DenseCodes("qweight", m), "scales", m, out);
  ABSL_ASSIGN_OR_RETURN(Tensor perm, IdentityPermutation(m.k));
  std::ranges::stable_sort(std::span(perm.mutable_data<int32_t>(), m.k), {},
                           [groups = m.g_idx->data<int32_t>()](int32_t k) { return groups[k]; });
  out["perm"] = perm;

  // The sorted groups are worth storing only if they differ in size.
  Quantized sorted = m;
  ABSL_ASSIGN_OR_RETURN(sorted.g_idx, m.g_idx->Clone());
  std::ranges::sort(std::span(sorted.g_idx->mutable_data<int32_t>(), m.k));
  DropNeutralGroupIndex(sorted);
  if (sorted.g_idx) out["g_idx"] = *sorted.g_idx;

  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> places, PlacesOfInputs(perm));
  return PutCodesAndScales(SortedCodes(m, places), "scales", m, out);
}

absl::StatusOr<Quantized> UnpackGptqMarlin(Source& in) {
  ABSL_ASSIGN_OR_RETURN(Quantized m, StartWithScales(in, "qweight", "scales"));
  ABSL_ASSIGN_OR_RETURN(const Tensor perm, in.Has("perm") ? in.Take("perm", {kInt32}, {m.k})
                                                          : IdentityPermutation(m.k));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> places, PlacesOfInputs(perm));
  ABSL_ASSIGN_OR_RETURN(const Tensor sorted,
                        in.Has("g_idx") ? in.Take("g_idx", {kInt32}, {m.k}) : GroupIndexOf(m));
  const std::span groups(sorted.data<int32_t>(), m.k);
  if (!std::ranges::is_sorted(groups)) {
    return InvalidArgument(
        "tensors[\"g_idx\"] is not sorted; layout gptq_marlin needs g_idx[perm], or none");
  }
  ABSL_ASSIGN_OR_RETURN(Tensor g_idx, Tensor::Zeros(kInt32, {m.k}));
  for (int64_t k = 0; k < m.k; ++k) g_idx.mutable_data<int32_t>()[k] = groups[places[k]];
  m.g_idx = g_idx;
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(SortedCodes(m, places)));
  return m;
}

Arrangement QqqCodes(const Quantized& m) {
  const bool grouped = m.scheme.group_size != kPerChannel;
  return MarlinCodes("B", grouped ? MarlinTile::kQqqGrouped : MarlinTile::kQqqPerChannel, m, m.k);
}

Arrangement QqqChannelScales(const Quantized& m) {
  const Quantized per_channel = {.n = m.n, .k = m.k};
  return ByGroup("s_channel", kFloat32, per_channel, ChannelScaleOrder);
}

Arrangement QqqGroupScales(const Quantized& m) {
  return ByGroup("s_group", kFloat16, m, GroupedScaleOrder);
}

// Per channel QQQ's codes are in two's complement, and ours are offset by 8.
uint32_t FlipSignBits(uint32_t word) { return word ^ 0x88888888; }

absl::Status PackQqq(const Quantized& m, TensorMap& out) {
  ABSL_RETURN_IF_ERROR(Put(QqqCodes(m), m.codes, out));
  ABSL_RETURN_IF_ERROR(Put(QqqChannelScales(m), *m.channel_scales, out));
  if (m.scales) return Put(QqqGroupScales(m), *m.scales, out);
  ABSL_ASSIGN_OR_RETURN(out["B"], MapWords(out["B"], FlipSignBits));
  ABSL_ASSIGN_OR_RETURN(out["s_group"], Tensor::Zeros(kFloat16, {0}));
  return absl::OkStatus();
}

absl::StatusOr<Quantized> UnpackQqq(Source& in) {
  ABSL_ASSIGN_OR_RETURN(Tensor words, in.Peek("B", 2));
  const int64_t n = CeilDiv(words.dim(1), 2);
  const bool grouped = in.Has("s_group");
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Peek(grouped ? "s_group" : "s_channel"));
  ABSL_ASSIGN_OR_RETURN(Quantized m, in.Start(Preset::kW4a8, n, 16 * words.dim(0),
                                              grouped ? CeilDiv(scales.size(), n) : 1));
  if (grouped && m.scheme.group_size == kPerChannel) {
    return InvalidArgument("tensors[\"s_group\"] is ", scales.Describe(),
                           ", but with one group to a row layout qqq needs it empty");
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor channel_scales, in.Take(QqqChannelScales(m)));
  m.channel_scales = channel_scales.Reshaped({m.n});
  ABSL_ASSIGN_OR_RETURN(words, in.Take("B", {kInt32}, QqqCodes(m).shape));
  if (grouped) {
    ABSL_ASSIGN_OR_RETURN(m.scales, in.Take(QqqGroupScales(m)));
  } else {
    ABSL_ASSIGN_OR_RETURN(words, MapWords(words, FlipSignBits));
  }
  ABSL_ASSIGN_OR_RETURN(m.codes, Gather(QqqCodes(m), words));
  return m;
}

}  // namespace

Arrangement MarlinCodes(std::string_view name, MarlinTile tile, const Quantized& m,
                        int64_t columns) {
  const auto index = [tile, bits = CodeBits(m.scheme.preset), rows = m.n](int64_t n, int64_t k) {
    return MarlinCodeIndex(tile, bits, rows, n, k);
  };
  return CodeWords(name, {columns / 16, 16 * m.n / WordCodes(m)}, m, columns, index);
}

absl::StatusOr<Quantized> StartFromTiles(Source& in, std::string_view codes_name,
                                         std::string_view scales_name, int inputs_per_tile) {
  ABSL_ASSIGN_OR_RETURN(const Tensor words, in.Peek(codes_name, 2));
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Peek(scales_name, 2));
  ABSL_ASSIGN_OR_RETURN(const Preset preset,
                        in.PresetOfWords(codes_name, words.dim(1), 16 * scales.dim(1)));
  return in.Start(preset, scales.dim(1), inputs_per_tile * words.dim(0), scales.dim(0));
}

std::vector<Codec> MarlinCodecs() {
  const Capacity classic = {.preset = Preset::kW4a16,
                            .multiples = {{256, 128}},
                            .group_sizes = {128, kPerChannel},
                            .scale_types = {kFloat16}};
  Capacity gptq = {
      .preset = Preset::kW4a16, .multiples = {{64, 128}}, .scale_types = {kFloat16, kBFloat16}};
  Capacity awq = gptq;
  gptq.act_order = true;
  awq.asymmetric = true;
  const Capacity qqq = {.preset = Preset::kW4a8, .multiples = {{64, 128}, {128, 64}}};
  return {{"marlin", {classic}, PackMarlin, UnpackMarlin},
          {"gptq_marlin", {gptq, WithEightBits(gptq)}, PackGptqMarlin, UnpackGptqMarlin},
          {"awq_marlin", {awq}, PackAwqMarlin, UnpackAwqMarlin},
          {"qqq", {qqq}, PackQqq, UnpackQqq}};
}

}  // namespace quantd::layouts
