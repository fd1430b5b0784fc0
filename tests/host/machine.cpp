// The part of the host's stand-in GPU that every kernel shares: its threads, and its narrow floats.

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>

namespace {

constexpr int max_threads = 8 * 640, stack_bytes = 1 << 18;

struct Thread {
  jmp_buf paused;
  bool started, finished;
  unsigned exchanges;
} threads[max_threads];

jmp_buf scheduler;
char* stacks = static_cast<char*>(malloc(size_t(max_threads) * stack_bytes));
unsigned exchanged[2][max_threads];
void (*kernel)(const void*);
const void* argument;
int faults;

constexpr int deadlocked = -1, trapped = -2;
sigjmp_buf escape;

int abandon(int reason) {
  for (Thread& thread : threads) thread.started = false;
  return reason;
}

// While one lives, a trap jumps to `escape`. Which signal it raises depends on the processor.
struct Traps {
  struct sigaction illegal, breakpoint;

  Traps() {
    struct sigaction ours = {};
    ours.sa_handler = [](int) { siglongjmp(escape, 1); };
    sigaction(SIGILL, &ours, &illegal), sigaction(SIGTRAP, &ours, &breakpoint);
  }
  ~Traps() { sigaction(SIGILL, &illegal, nullptr), sigaction(SIGTRAP, &breakpoint, nullptr); }
};

}  // namespace

extern "C" {

struct Dim { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
unsigned current, cluster_threads;  // the running thread is one of so many
unsigned progress;  // counts what threads may wait for

void __syncthreads() {
  if (!_setjmp(threads[current].paused)) _longjmp(scheduler, 1);
}

// Two buffers, as a thread may make its next exchange before its neighbours have read this one.
const unsigned* exchange_within_warp(unsigned value) {
  unsigned* values = exchanged[threads[current].exchanges++ % 2];
  values[threadIdx.x] = value;
  __syncthreads();
  return values + threadIdx.x / 32 * 32;
}

static void thread_main() {
  for (;;) {  // one block after another
    kernel(argument);
    threads[current].finished = true;
    __syncthreads();
  }
}

static void resume(unsigned t) {
  current = t, threadIdx.x = t % blockDim.x;
  if (_setjmp(scheduler)) return;
  if (threads[t].started) _longjmp(threads[t].paused, 1);
  threads[t].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + size_t(t) * stack_bytes, 0, stack_bytes};
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

// Returns how many divergent barriers there were, or why it was abandoned.
int launch(void (*entry)(const void*), unsigned blocks, unsigned count, const void* arguments) {
  kernel = entry, argument = arguments, blockDim.x = count, faults = 0;
  const Traps traps;
  if (sigsetjmp(escape, 1)) return abandon(trapped);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned t = 0; t < count; ++t) threads[t].finished = false, threads[t].exchanges = 0;
    for (unsigned finished = 0; finished < count;) {
      for (unsigned t = 0; t < count; ++t) {
        if (!threads[t].finished) resume(t), finished += threads[t].finished;
      }
      faults += finished != 0 && finished != count;
    }
  }
  return faults;
}

// For kernels whose threads wait for each other in loops. A round in which nothing happens is a deadlock.
int launch_clusters(void (*entry)(const void*), unsigned blocks, unsigned count, const void* arguments, unsigned cluster) {
  kernel = entry, argument = arguments, blockDim.x = count, gridDim.x = blocks, cluster_threads = cluster * count, faults = 0;
  const Traps traps;
  if (sigsetjmp(escape, 1)) return abandon(trapped);
  for (unsigned first = 0; first < blocks; first += cluster) {
    for (unsigned t = 0; t < cluster * count; ++t) threads[t].finished = false;
    for (unsigned finished = 0; finished < cluster * count;) {
      const unsigned before = progress + finished;
      for (unsigned t = 0; t < cluster * count; ++t) {
        blockIdx.x = first + t / count;
        if (!threads[t].finished) resume(t), finished += threads[t].finished;
      }
      if (progress + finished == before) return abandon(deadlocked);
    }
  }
  return faults;
}

// To nearest even. With `largest` it saturates there; with 0 it overflows to infinity.
unsigned narrow_float(float value, int exponent, int mantissa, float largest) {
  const unsigned magnitudes = (1u << (exponent + mantissa)) - 1, infinity = magnitudes >> mantissa << mantissa;
  if (std::isnan(value)) return magnitudes;
  const int lowest = 2 - (1 << (exponent - 1));
  const double size = std::fmin(std::fabs(value), largest ? largest : 0x1p200);
  const int binade = size < std::ldexp(1, lowest) ? lowest : std::ilogb(size);
  const unsigned code = ((binade - lowest) << mantissa) + unsigned(std::nearbyint(std::ldexp(size, mantissa - binade)));
  return (!largest && code > infinity ? infinity : code) | (std::signbit(value) ? magnitudes + 1 : 0);
}

float widen_float(unsigned code, int exponent, int mantissa) {
  const unsigned magnitudes = (1u << (exponent + mantissa)) - 1, size = code & magnitudes;
  const unsigned field = size >> mantissa, fraction = size - (field << mantissa), top = magnitudes >> mantissa;
  const bool has_infinity = exponent != 4;
  if (has_infinity ? field == top && fraction : size == magnitudes) return NAN;
  const int lowest = 2 - (1 << (exponent - 1));
  const double value = has_infinity && field == top ? INFINITY
                       : field ? std::ldexp(fraction + (1 << mantissa), lowest + int(field) - 1 - mantissa)
                               : std::ldexp(fraction, lowest - mantissa);
  return code > magnitudes ? -value : value;
}

}
