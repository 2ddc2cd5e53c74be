// Runs a block's threads one after another, each on a stack of its own.
//
// A warp runs on until it reaches a barrier, and only then the next. So a missing barrier gives a wrong result, in
// the blocks that take their warps in one order or in those that take them in the other.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Index {
  unsigned x;
} threadIdx, blockIdx, gridDim;

struct Range {
  const char *start, *end;
};

alignas(128) char shared_bytes[256 << 10];

namespace emulator {

constexpr int MOST_THREADS = 512, MOST_COPIES = 256, STACK_BYTES = 256 << 10, SLOT_BYTES = 64;

enum State { NEW, AT_WARP_OP, AT_BARRIER, DONE };

struct Copy {
  char* target;
  const void* source;  // null for zeros
};

struct Thread {
  jmp_buf resume;
  State state;
  int warp_ops, copy_count;
  Copy copies[MOST_COPIES];
} threads[MOST_THREADS];

jmp_buf scheduler;
const char* failure;
const Range* tensors;  // up to an empty one
unsigned shared_size;
int barrier_votes, last_votes;
void (*kernel)();

inline Thread& self() { return threads[threadIdx.x]; }

inline void require(bool holds, const char* otherwise) {
  if (!holds) failure = otherwise, _longjmp(scheduler, 1);
}

[[gnu::noipa]] void pause(State state) {
  self().state = state;
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

// Each lane gives a value, and gets the warp's. Two sets of slots let a lane go on while others still read.
template <typename T>
const T* from_all_lanes(T value) {
  static_assert(sizeof(T) <= SLOT_BYTES);
  alignas(16) static char slots[2][32 * SLOT_BYTES];
  T* const values = reinterpret_cast<T*>(slots[self().warp_ops++ % 2]);
  values[threadIdx.x % 32] = value;
  pause(AT_WARP_OP);
  return values;
}

inline char* shared_at(unsigned address, unsigned size) {
  require(address % size == 0 && address + size <= shared_size, "a wrong address in shared memory");
  return shared_bytes + address;
}

template <typename T>
T* in_a_tensor(T* address, unsigned size = sizeof(T)) {
  const char* const start = (const char*)address;
  const Range* range = tensors;
  while (range->end && !(range->start <= start && start + size <= range->end)) ++range;
  require(range->end && size_t(start) % size == 0, "a wrong address in global memory");
  return address;
}

[[gnu::noipa]] void resume(unsigned index) {
  static char* const stacks = (char*)malloc(size_t(MOST_THREADS) * STACK_BYTES);
  threadIdx.x = index;
  if (_setjmp(scheduler)) return;
  if (self().state != NEW) _longjmp(self().resume, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks + size_t(index) * STACK_BYTES, .ss_size = STACK_BYTES};
  makecontext(&context, [] { kernel(), pause(DONE); }, 0);
  setcontext(&context);
}

inline State run_warp(unsigned first) {
  while (threads[first].state != DONE) {
    for (unsigned lane = first; lane < first + 32 && !failure; ++lane) {
      resume(lane);
      if (!failure && threads[lane].state != threads[first].state) failure = "a warp has diverged";
    }
    if (failure || threads[first].state == AT_BARRIER) break;
  }
  return threads[first].state;
}

inline void run_block(unsigned warps) {
  memset(shared_bytes, 0xff, shared_size);  // NaN in every float type
  for (unsigned index = 0; index < 32 * warps; ++index) {
    threads[index].state = NEW, threads[index].warp_ops = threads[index].copy_count = 0;
  }
  for (unsigned waiting = warps; waiting && !failure; last_votes = barrier_votes) {
    waiting = barrier_votes = 0;
    for (unsigned turn = 0; turn < warps; ++turn) {
      waiting += run_warp(32 * (blockIdx.x % 2 ? warps - 1 - turn : turn)) == AT_BARRIER;
    }
    if (!failure && waiting % warps) failure = "only some warps have reached a barrier";
  }
}

// Null if all went well.
inline const char* run_grid(void (*body)(), unsigned blocks, unsigned warps, unsigned shared, const Range* ranges) {
  kernel = body, gridDim.x = blocks, shared_size = shared, tensors = ranges, failure = nullptr;
  for (blockIdx.x = 0; blockIdx.x < blocks && !failure; ++blockIdx.x) run_block(warps);
  return failure;
}

}  // namespace emulator
