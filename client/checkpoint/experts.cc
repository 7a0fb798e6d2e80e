#include "client/checkpoint/experts.h"

#include <algorithm>
#include <map>
#include <utility>

#include "client/checkpoint/names.h"
#include "formats/stack.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// A block's members, by their parts and then by their experts.
using Block = std::map<std::string, std::map<int64_t, size_t>>;

std::string UsualPart(const std::string& part) {
  return part == "w1" ? "gate_proj" : part == "w2" ? "down_proj" : part == "w3" ? "up_proj" : part;
}

std::string KindOf(const ExpertMatrix& member) {
  std::string kind = absl::StrCat(member.n, " ", member.k, " ", member.has_bias);
  if (member.stored == nullptr) return kind;
  const Form& form = member.stored->form;
  return absl::StrCat(kind, " ", Describe(form), " ", form.static_input, Name(form.float_type));
}

absl::StatusOr<bool> ShareTensorScale(const Checkpoint& source, const StoredLayer& a,
                                      const StoredLayer& b) {
  for (const char* part : {"weight_global_scale", "weight_scale_2", "global_scale"}) {
    if (!a.tensors.contains(part) || !b.tensors.contains(part)) continue;
    const auto read = [&](const std::string& name) { return source.ReaderOf(name).Read(name); };
    ABSL_ASSIGN_OR_RETURN(const Tensor first, read(a.tensors.at(part)));
    ABSL_ASSIGN_OR_RETURN(const Tensor second, read(b.tensors.at(part)));
    if (!std::ranges::equal(first.bytes(), second.bytes())) return false;
  }
  return true;
}

// Empty if there is none.
absl::StatusOr<std::string_view> FindObstacle(const Checkpoint& source, const Projection& whole,
                                              std::span<const ExpertMatrix> members) {
  const ExpertMatrix& first = members[whole.members[0][0]];
  for (const std::vector<size_t>& own : whole.members) {
    const auto differs = [&](size_t i) { return KindOf(members[i]) != KindOf(first); };
    if (std::ranges::any_of(own, differs)) return "they differ in shape or scheme";
    if (first.stored == nullptr || own.size() == 1) continue;
    ABSL_ASSIGN_OR_RETURN(const bool agree, ShareTensorScale(source, *members[own[0]].stored,
                                                             *members[own[1]].stored));
    if (!agree) return "a gate has another tensor scale than its up projection";
  }
  if (whole.is_interleaved && first.n % 2 != 0) return "they have an odd number of rows";
  if (first.stored == nullptr) return "";
  const Form& form = first.stored->form;
  if (form.act_order || form.scheme.sparsity != Sparsity::kDense) {
    return "they have act-order or are sparse";
  }
  const bool cuts_blocks =
      whole.is_interleaved || (whole.members[0].size() > 1 && form.n % kFp8BlockSize != 0);
  return cuts_blocks && ScaleRowShift(form.scheme) == kFp8BlockShift
             ? "their gates are no whole number of FP8 blocks"
             : "";
}

// None unless each of `count` experts has all of `parts`.
std::optional<Projection> Gather(const Block& block, const std::vector<std::string>& parts,
                                 int64_t count) {
  const bool is_gated = parts.size() > 1 || parts[0] == "w13";
  Projection whole{.part = is_gated ? "gate_up_proj" : parts[0],
                   .is_interleaved = parts[0] == "w13"};
  whole.members.resize(count);
  for (const std::string& part : parts) {
    const auto found = block.find(part);
    if (found == block.end() || std::ssize(found->second) != count) return std::nullopt;
    for (const auto& [expert, member] : found->second) {
      if (expert >= count) return std::nullopt;
      whole.members[expert].push_back(member);
    }
  }
  return whole;
}

// Up and down; or none if the block has other layers than those, or lacks any.
std::vector<Projection> ProjectionsOf(const Block& block) {
  std::vector<std::string> ups;
  for (const char* part : {"gate_proj", "up_proj", "gate_up_proj", "w13"}) {
    if (block.contains(part)) ups.emplace_back(part);
  }
  const bool is_known = ups.size() == 1 ? ups[0] != "gate_proj"
                                        : ups == std::vector<std::string>{"gate_proj", "up_proj"};
  const int64_t count = std::ssize(block.begin()->second);
  if (!is_known || block.size() != ups.size() + 1 || count > kMaxExperts) return {};
  const std::optional<Projection> up = Gather(block, ups, count);
  const std::optional<Projection> down = Gather(block, {"down_proj"}, count);
  return up && down ? std::vector{*up, *down} : std::vector<Projection>{};
}

// The same weights, with their one scale repeated for each row.
absl::Status ScaleEachRow(Quantized& matrix) {
  ABSL_ASSIGN_OR_RETURN(Tensor scales, Tensor::Zeros(matrix.scales->dtype(), {matrix.n, 1}));
  const std::span<const std::byte> scale = matrix.scales->bytes();
  for (int64_t n = 0; n < matrix.n; ++n) {
    std::ranges::copy(scale, scales.mutable_data<std::byte>() + n * scale.size());
  }
  matrix.scales = scales;
  matrix.scheme.group_size = kPerChannel;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Joining> PlanJoining(const Checkpoint& source,
                                    std::span<const ExpertMatrix> members) {
  std::map<std::string, Block, decltype(&NaturalLess)> blocks(NaturalLess);
  for (size_t i = 0; i < members.size(); ++i) {
    const ExpertMatrix& member = members[i];
    if (!member.experts.empty()) blocks[member.experts][UsualPart(member.part)][member.expert] = i;
  }
  Joining joining;
  std::map<std::string_view, std::string> first_with;
  for (const auto& [experts, block] : blocks) {
    std::vector<Projection> both = ProjectionsOf(block);
    std::string_view obstacle = both.empty() ? "they are no whole up and down projections" : "";
    for (Projection& whole : both) {
      whole.experts = experts;
      if (!obstacle.empty()) continue;
      ABSL_ASSIGN_OR_RETURN(obstacle, FindObstacle(source, whole, members));
    }
    if (obstacle.empty()) {
      joining.projections.insert(joining.projections.end(), both.begin(), both.end());
    } else if (first_with.try_emplace(obstacle, experts).second) {
      joining.notes.push_back(
          absl::StrCat("experts such as ", Quoted(experts), " stay apart, since ", obstacle));
    }
  }
  return joining;
}

absl::StatusOr<Tensor> JoinRows(const Projection& projection, std::span<const Tensor> members) {
  const Tensor& first = members.front();
  if (members.size() == 1 && !projection.is_interleaved) return first;
  const auto differs = [&](const Tensor& other) { return other.Describe() != first.Describe(); };
  if (first.rank() == 0 || first.size() == 0 || std::ranges::any_of(members, differs)) {
    return InvalidArgument("its gate is ", first.Describe(), " and its up projection ",
                           members.back().Describe(), "; leave out --join-experts");
  }
  Shape shape = first.shape();
  shape[0] *= std::ssize(members);
  ABSL_ASSIGN_OR_RETURN(Tensor whole, Tensor::Zeros(first.dtype(), shape));
  auto* to = whole.mutable_data<std::byte>();
  const int step = projection.is_interleaved ? 2 : 1;
  const int64_t row_bytes = first.size_bytes() / first.dim(0);
  for (const Tensor& member : members) {
    for (int start = 0; start < step; ++start) {
      for (int64_t row = start; row < member.dim(0); row += step) {
        to = std::copy_n(member.data<std::byte>() + row * row_bytes, row_bytes, to);
      }
    }
  }
  return whole;
}

absl::StatusOr<Quantized> JoinRows(const Projection& projection, std::vector<Quantized> members) {
  if (members.size() > 1) {
    for (Quantized& member : members) {
      if (member.scheme.group_size == kPerTensor) {
        ABSL_RETURN_IF_ERROR(ScaleEachRow(member));
      }
    }
    return StackRows(members);
  }
  Quantized& whole = members.front();
  ABSL_ASSIGN_OR_RETURN(whole.codes, JoinRows(projection, {{whole.codes}}));
  for (const auto field : kRowTensors) {
    if (!(whole.*field)) continue;
    ABSL_ASSIGN_OR_RETURN(whole.*field, JoinRows(projection, {{*(whole.*field)}}));
  }
  return whole;
}

}  // namespace quantd::checkpoint
