// What transformers, vLLM and SGLang make of a checkpoint.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/checkpoint/architecture.h"
#include "client/checkpoint/form.h"

namespace quantd::checkpoint {

// quantd reads all that it writes.
enum class Loader : uint8_t { kTransformers, kVllm, kSglang, kQuantd };
inline constexpr Loader kOtherLoaders[] = {Loader::kTransformers, Loader::kVllm, Loader::kSglang};
// As --for spells it.
std::string_view Name(Loader loader);
// Such as "vLLM 0.36.0".
std::string Title(Loader loader);

// From good to bad. A loader that misreads a checkpoint gives wrong results and no error.
enum class Outcome : uint8_t { kLoads, kUnknown, kRejects, kMisreads };
std::string_view Name(Outcome outcome);

// The result of a command, as far as loaders care.
struct Offer {
  const Architecture* architecture = nullptr;
  std::string layout;
  std::optional<Loader> loader;  // None if it is for all of them.
  std::vector<Layer> layers;
};

// Whether FP8's scales for a whole tensor get the names that transformers has for them.
bool UsesTransformersScaleNames(std::string_view layout, std::optional<Loader> loader);
// Whether the layout keeps experts as gpt-oss does, in stacks of MXFP4 blocks.
bool StacksExperts(std::string_view layout, const Architecture& architecture);
// Whether transformers finds experts that stay in floats only in stacks.
bool NeedsFloatExpertsStacked(const Offer& offer);
// transformers expects every tensor that it joins or cuts to be packed, unless the config's group
// for experts is FP8. Whether the config needs such a group, with no layer in it, for that reason.
bool NeedsEmptyFp8Group(const Offer& offer);
// transformers runs some checkpoints in only one type, such as those with FP4 weights in bfloat16.
// That type, if the config is to have it in place of the model's own.
std::optional<DType> DTypeForTransformers(const Offer& offer);

struct Trouble {
  Outcome outcome = Outcome::kLoads;
  size_t layer = 0;        // Of the offer.
  std::string_view why;    // A clause about the loader, such as "it drops their zero points".
  bool is_unread = false;  // It does not know the layout, and would go on with random weights.
};
// The worst for each layer that has any.
std::vector<Trouble> FindTroubles(const Offer& offer, Loader loader);

struct Verdict {
  Loader loader;
  Outcome outcome = Outcome::kLoads;
  std::string why;
  // The config must make it stop with an error, which it would not do by itself.
  bool needs_stopping = false;
};
// One for each of kOtherLoaders. Fails if a loader that the offer is for would misread it, or if it
// is for one loader and that rejects it.
absl::StatusOr<std::vector<Verdict>> Judge(const Offer& offer);

}  // namespace quantd::checkpoint
