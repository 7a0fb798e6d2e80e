// The table of rounding rules, and calls to a rule by its index in the table.

#pragma once

#include <array>
#include <optional>
#include <type_traits>

#include "formats/rules/foreign_float.h"
#include "formats/rules/foreign_integer.h"
#include "formats/rules/foreign_nvfp4.h"
#include "formats/rules/own.h"
#include "formats/rules/rule.h"

namespace quantd::rules {

template <typename... Rules>
struct RuleTable {
  static constexpr std::array<RuleInfo, sizeof...(Rules)> kInfos = {Rules::kInfo...};

  template <typename Rule>
  QUANTD_HD static constexpr int IndexOf() {
    int index = 0;
    static_cast<void>(((std::is_same_v<Rule, Rules> || (++index, false)) || ...));
    return index;
  }

  static std::optional<TensorScale> FitTensor(int rule, float largest, DType source_type) {
    return std::array{&Rules::FitTensor...}[rule](largest, source_type);
  }

  QUANTD_HD static float ChannelScaleFor(int rule, const Setting& setting, Range range) {
    float scale = 0;
    int index = 0;
    ((index++ == rule ? void(scale = Rules::ChannelScaleFor(setting, range)) : void()), ...);
    return scale;
  }

  QUANTD_HD static GroupFit Fit(int rule, const Setting& setting, Range range,
                                float channel_scale) {
    // Which of -0 and +0 is the lesser depends on the order of a search. Adding 0 makes both +0.
    range = {range.low + 0.0F, range.high + 0.0F};
    GroupFit fit;
    int index = 0;
    ((index++ == rule ? void(fit = Rules::Fit(setting, range, channel_scale)) : void()), ...);
    return fit;
  }
};

// The first rule that serves a preset is its default.
using Table = RuleTable<OwnInteger, OwnW4a8, OwnW4afp8, OwnNvfp4, OwnFp8, OwnMxfp4, AutoAwq,
                        AutoGptq, Marlin, ModelOpt, TrtLlm, CompressedTensorsInteger,
                        CompressedTensorsNvfp4, CompressedTensorsFp8, CompressedTensorsMxfp4,
                        TorchAo, TorchAoMxfp4, Qqq, FastDeploy, Vllm>;

}  // namespace quantd::rules
