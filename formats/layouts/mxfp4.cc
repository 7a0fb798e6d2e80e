// MXFP4 as gpt-oss stores it: our bytes, with an axis for the blocks and perhaps one for experts.

#include "formats/layouts/codec.h"
#include "formats/layouts/source.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

constexpr int64_t kBlockBytes = kMxfp4GroupSize / 2;

absl::Status PackMxfp4(const Quantized& m, TensorMap& out) {
  out["blocks"] = m.codes.Reshaped({m.n, Groups(m), kBlockBytes});
  out["scales"] = *m.scales;
  return absl::OkStatus();
}

absl::StatusOr<Quantized> UnpackMxfp4(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor blocks, in.Take("blocks", {DType::kUInt8}));
  Shape per_block = blocks.shape();
  if (blocks.rank() < 3 || blocks.rank() > 4 || per_block.back() != kBlockBytes ||
      blocks.size() == 0) {
    return InvalidArgument("tensors[\"blocks\"] is ", blocks.Describe(),
                           ", but layout mxfp4 needs [N, K/32, 16] or [experts, N, K/32, 16]");
  }
  per_block.pop_back();
  const int64_t groups = per_block.back();
  const int64_t n = blocks.size() / kBlockBytes / groups;
  ABSL_ASSIGN_OR_RETURN(Quantized m,
                        in.Start(in.Mxfp4Preset(), n, groups * kMxfp4GroupSize, groups));
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Take("scales", {DType::kUInt8}, per_block));
  m.codes = blocks.Reshaped({n, groups * kBlockBytes});
  m.scales = scales.Reshaped({n, groups});
  return m;
}

}  // namespace

std::vector<Codec> Mxfp4Codecs() {
  return {{"mxfp4",
           {{.preset = Preset::kMxfp4}, {.preset = Preset::kMxfp4afp8}},
           PackMxfp4,
           UnpackMxfp4}};
}

}  // namespace quantd::layouts
