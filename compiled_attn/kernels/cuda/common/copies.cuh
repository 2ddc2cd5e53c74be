// Asynchronous copies into shared memory, each by one thread.
#pragma once
#include "types.cuh"

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Of 16 bytes. Unless they `exist`, nothing is read and zeros arrive.
INLINE void start_copy(u32 target, const void* source, bool exist = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(exist ? 16 : 0)
               : "memory");
}

INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
