// Properties that hold for every input. libFuzzer drives them under sanitizers, and
// property_test.cc with seeded bytes. Each aborts if its property is broken, and otherwise returns
// whether the code under test accepted the input.

#pragma once

#include <cstdint>
#include <span>

namespace quantd::fuzz {

// Damaged tensors are refused or unpack to a valid matrix, and packing never changes a value.
bool Codecs(std::span<const uint8_t> input);

// A file is refused, or each of its tensors lies within it and can be read.
bool Safetensors(std::span<const uint8_t> input);

// A damaged request is served or refused with a reason, and leaves the daemon as it found it.
bool Requests(std::span<const uint8_t> input);

}  // namespace quantd::fuzz
