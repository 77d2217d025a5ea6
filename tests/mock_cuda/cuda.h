// What g++ needs to compile CuPy's kernels and run them on one thread of an x86-64 CPU.

#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

// CUDA's keywords and built-in functions.

#define __device__
#define __host__
#define __global__
#define __shared__ static  // Blocks run one after the other.
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __clz __builtin_clz
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
static const int warpSize = 32;

#define INTEGER_MIN_MAX(T)                         \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
INTEGER_MIN_MAX(int)
INTEGER_MIN_MAX(unsigned)
INTEGER_MIN_MAX(long)
INTEGER_MIN_MAX(long long)
INTEGER_MIN_MAX(unsigned long long)
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

// CUDA has its atomic operations for these types only. CuPy's atomics.cuh builds the rest on them.
#define ATOMIC(name, T, result)        \
  inline T name(T* address, T value) { \
    T old = *address;                  \
    *address = result;                 \
    return old;                        \
  }
#define ATOMIC_ADD(T) ATOMIC(atomicAdd, T, old + value)
#define ATOMIC_MIN_MAX(T) ATOMIC(atomicMin, T, min(old, value)) ATOMIC(atomicMax, T, max(old, value))
ATOMIC_ADD(int)
ATOMIC_ADD(unsigned)
ATOMIC_ADD(unsigned long long)
ATOMIC_ADD(float)
ATOMIC_ADD(double)
ATOMIC_MIN_MAX(int)
ATOMIC_MIN_MAX(unsigned)
ATOMIC_MIN_MAX(long long)
ATOMIC_MIN_MAX(unsigned long long)

template <class T> T atomicCAS(T* address, T expected, T value) {
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

// CuPy's own headers. An inline function is compiled only for the kernels that call it.
#include <cupy/carray.cuh>
#include <cupy/math_constants.h>
#undef __device__
#define __device__ inline
#include <cupy/atomics.cuh>
#undef __device__
#define __device__

// CuPy's half types need CUDA's headers. These only convert, since otxp computes in float32.

class float16 {
  _Float16 value;

 public:
  float16() {}
  template <class T> explicit float16(T x) : value(float(x)) {}
  template <class T> float16& operator=(T x) { return *this = float16(x); }
  operator float() const { return value; }
};

class bfloat16 {
  unsigned short upper_bits;

 public:
  bfloat16() {}
  template <class T> explicit bfloat16(T x) {
    unsigned bits = __float_as_int(x);
    upper_bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties round to even.
  }
  template <class T> bfloat16& operator=(T x) { return *this = bfloat16(x); }
  operator float() const { return __int_as_float(upper_bits << 16); }
};

namespace mock {

// The kernel that is running, bound to its arguments.
static void (*kernel)();
static void** arguments;

template <int... I> struct Indices {};

template <class... Types, int... I> void call(void (*function)(Types...), Indices<I...>) {
  function(*(Types*)arguments[I]...);
}

template <class... Types> void call(void (*function)(Types...)) {
  call(function, Indices<__integer_pack(int(sizeof...(Types)))...>());
}

// Threads that wait for each other are fibers: each has a stack, and runs until its next barrier.

const unsigned MOST_THREADS = 1024, STACK_WORDS = 2048, SAVED_REGISTERS = 6;
static bool on_fibers, finished[MOST_THREADS];
static void *scheduler, *fibers[MOST_THREADS];  // Their stack pointers, while they do not run.

// Store the stack pointer in the first argument, and go on with the stack in the second. libc's
// swapcontext would add a system call to each of the thousands of switches in one launch.
static __attribute__((naked, noipa)) void switch_stack(void**, void*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

inline void yield() { switch_stack(&fibers[threadIdx.x], scheduler); }

// The threads of a block or of a warp. Those that have finished are not waited for.
struct Barrier {
  unsigned running, arrived, openings;

  void wait() {
    if (!on_fibers) return;
    unsigned before = openings;
    arrived++;
    while (openings == before && arrived < running) yield();
    if (openings == before) arrived = 0, openings++;
  }
};
static Barrier block, warps[MOST_THREADS / warpSize];

inline void run_fiber() {
  kernel();
  finished[threadIdx.x] = true;
  block.running--;
  warps[threadIdx.x / warpSize].running--;
  yield();
}

inline void run_block_on_fibers() {
  alignas(16) static void* stacks[MOST_THREADS][STACK_WORDS];
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    void** return_address = &stacks[thread][STACK_WORDS - 2];  // Aligned as a call would leave it.
    *return_address = (void*)run_fiber;
    fibers[thread] = return_address - SAVED_REGISTERS;
    finished[thread] = false;
    block.running++;
    warps[thread / warpSize].running++;
  }
  on_fibers = true;
  while (block.running)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
      if (!finished[threadIdx.x]) switch_stack(&scheduler, fibers[threadIdx.x]);
}

// Each thread of a warp offers a value, and gets the one that the given thread offers.
template <class T> T exchange(T value, unsigned thread) {
  static T offered[MOST_THREADS];
  offered[threadIdx.x] = value;
  warps[threadIdx.x / warpSize].wait();
  value = offered[thread];
  warps[threadIdx.x / warpSize].wait();
  return value;
}

// How a kernel's threads are run.
enum Schedule {
  ONE_THREAD,  // The kernel strides over its array by the size of the grid, so one thread does all.
  LAST_FIRST,  // Each runs to its end. In a reduction, a thread reads only what later ones wrote.
  FIBERS,
};

template <Schedule schedule, bool flushes_subnormals>
void launch(void (*bound_kernel)(), unsigned blocks, unsigned threads, void** pointers) {
  const unsigned FLUSH_INPUTS_AND_RESULTS = 0x8040, control = __builtin_ia32_stmxcsr();
  if (flushes_subnormals) __builtin_ia32_ldmxcsr(control | FLUSH_INPUTS_AND_RESULTS);
  kernel = bound_kernel;
  arguments = pointers;
  gridDim = {schedule == ONE_THREAD ? 1 : blocks, 1, 1};
  blockDim = {schedule == ONE_THREAD ? 1 : threads, 1, 1};
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    if constexpr (schedule == FIBERS) run_block_on_fibers();
    else for (threadIdx.x = blockDim.x; threadIdx.x--;) kernel();
  }
  __builtin_ia32_ldmxcsr(control);
}

}  // namespace mock

// CUDA's barriers, and its exchanges within a warp.

inline void __syncthreads() { mock::block.wait(); }
inline void __syncwarp(unsigned = 0) { mock::warps[threadIdx.x / warpSize].wait(); }

template <class T> T __shfl_sync(unsigned, T value, int lane, int width = warpSize) {
  return mock::exchange(value, threadIdx.x / width * width + lane);
}

template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance, int width = warpSize) {
  return mock::exchange(value, threadIdx.x - (threadIdx.x % width >= distance ? distance : 0));
}

template <class T> T __shfl_xor_sync(unsigned, T value, int mask, int = warpSize) {
  return mock::exchange(value, threadIdx.x ^ mask);
}
