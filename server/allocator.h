// Keeps the daemon's resident size close to what it uses.

#pragma once

namespace quantd {

// Bounds the free memory that ReleaseFreeMemory cannot reach. Call it before any thread starts.
void ConfigureAllocator();

// Gives the pages of freed blocks back to the system.
void ReleaseFreeMemory();

}  // namespace quantd
