// The subset of CUDA that the kernels use, emulated on one CPU thread.
//
// Blocks run in turn. A block's threads are function calls, or coroutines if the kernel declares its
// THREADS. `reverse` runs blocks and threads in the opposite order, which exposes a missing barrier.
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

using std::max;
using std::min;

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
inline long long __double_as_longlong(double value) { return bit_cast<long long>(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline long long clock64() {
  static long long cycle_count;
  return cycle_count += 1 << 30;
}

template <class T> T atomicAdd(T* p, T value) { return std::exchange(*p, *p + value); }
template <class T> T atomicMax(T* p, T value) { return std::exchange(*p, max(*p, value)); }
template <class T> T atomicOr(T* p, T value) { return std::exchange(*p, *p | value); }

namespace emulator {

constexpr size_t kStackBytes = 32 << 10;

// The saved context from which a coroutine resumes.
struct Context {
  void* registers[5];
};

struct Thread {
  Context context;
  bool finished;
  char stack[kStackBytes];
};

static std::function<void()> body;
static Context scheduler;
static Thread* current;

// swapcontext would make a system call for each switch, and take most of the tests' time.
#define SWITCHING __attribute__((noipa, no_sanitize("address", "undefined")))

SWITCHING static void jump_to(Context* to) { __builtin_longjmp(to->registers, 1); }

SWITCHING static void switch_to(Context* to, Context* from) {
  if (!__builtin_setjmp(from->registers)) jump_to(to);
}

static void run_thread_loop() {
  for (;;) {
    switch_to(&scheduler, &current->context);
    body();
    current->finished = true;
  }
}

// Runs `current` up to its first switch. The coroutine is then reused for every later block.
SWITCHING static void start_thread() {
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack.ss_sp = current->stack;
  entry.uc_stack.ss_size = kStackBytes;
  makecontext(&entry, run_thread_loop, 0);
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&entry);
}

// Returns false if some threads exited while others waited at a barrier.
static bool run_with_barriers(bool reverse) {
  static Thread threads[1024];
  static unsigned started_count;
  for (; started_count < blockDim.x; ++started_count) {
    current = &threads[started_count];
    start_thread();
  }
  for (;;) {
    unsigned finished = 0;
    for (unsigned t = 0; t < blockDim.x; ++t) {
      threadIdx.x = reverse ? blockDim.x - 1 - t : t;
      current = &threads[threadIdx.x];
      switch_to(&current->context, &scheduler);
      finished += std::exchange(current->finished, false);
    }
    current = nullptr;
    if (finished == blockDim.x) return true;
    if (finished) {
      started_count = 0;
      return false;
    }
  }
}

template <class... Types, size_t... I>
void call_kernel(void (*kernel)(Types...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Types*>(arguments[I])...);
}

template <class... Types>
bool launch(void (*kernel)(Types...), unsigned blocks, unsigned threads, void** arguments,
            bool barriers, bool reverse) {
  if (!blocks || !threads || threads > 1024) return false;
  gridDim.x = blocks;
  blockDim.x = threads;
  body = [&] { call_kernel(kernel, arguments, std::index_sequence_for<Types...>()); };
  for (unsigned b = 0; b < blocks; ++b) {
    blockIdx.x = reverse ? blocks - 1 - b : b;
    if (barriers && !run_with_barriers(reverse)) return false;
    for (unsigned t = 0; !barriers && t < threads; ++t) {
      threadIdx.x = reverse ? threads - 1 - t : t;
      body();
    }
  }
  return true;
}

}  // namespace emulator

inline void __syncthreads() {
  if (!emulator::current) std::abort();
  emulator::switch_to(&emulator::scheduler, &emulator::current->context);
}

#define EXPORT(kernel, barriers)                                                              \
  extern "C" bool launch_##kernel(unsigned blocks, unsigned threads, void** arguments,        \
                                  bool reverse) {                                             \
    return emulator::launch(kernel, blocks, threads, arguments, barriers, reverse);           \
  }
