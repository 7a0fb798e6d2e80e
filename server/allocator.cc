#include "server/allocator.h"

#include <malloc.h>

namespace quantd {
namespace {

// malloc_trim does not release the free top of a thread's arena. Left alone, glibc makes eight
// arenas a core, and lets each top grow to twice the largest block ever freed, up to 64 MiB.
constexpr int kArenas = 8;
constexpr int kFreeTopBytes = 8 << 20;
// Tensors of this size ask for huge pages. In an arena, that advice would outlive them.
constexpr int kOwnMappingBytes = 4 << 20;

}  // namespace

void ConfigureAllocator() {
  mallopt(M_ARENA_MAX, kArenas);
  mallopt(M_TRIM_THRESHOLD, kFreeTopBytes);
  mallopt(M_MMAP_THRESHOLD, kOwnMappingBytes);
}

void ReleaseFreeMemory() { malloc_trim(0); }

}  // namespace quantd
