// Host memory of others that GPUs reach directly. Thread-safe.

#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace quantd::cuda {

// Device::Pin. Both it and the end of its result make that GPU the calling thread's.
std::shared_ptr<const void> PinHostMemory(int ordinal, std::span<std::byte> memory);

// Whether `bytes` lie in such memory. Every GPU then has them at the same address as the host.
bool IsPinned(std::span<const std::byte> bytes);

}  // namespace quantd::cuda
