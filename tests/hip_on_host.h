// Runs HIP kernels on the CPU. The threads of a block take turns, each up to its next barrier or vote.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define __builtin_amdgcn_exp2f exp2f

static struct { unsigned x; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler, threads[512];
static char stacks[512][1 << 16];
static bool has_ended[512];
static unsigned wavefront, running, barriers[17];
static const char* packed;
static size_t unpacked;

// Waits for the `count` threads that share `barrier`.
static void meet(unsigned* barrier, unsigned count) {
  const unsigned everyone = *barrier / count * count + count;
  for (++*barrier; *barrier < everyone;) swapcontext(&threads[threadIdx.x], &scheduler);
}

static void __syncthreads() { meet(&barriers[16], blockDim.x); }
static void __syncwarp() { meet(&barriers[threadIdx.x / wavefront], wavefront); }

// The values of all the lanes of this wavefront, which last until the exchange after the next.
template <typename T> static const T* exchange(T own) {
  static T values[2][512];
  T* turn = values[barriers[threadIdx.x / wavefront] / wavefront % 2];
  turn[threadIdx.x] = own;
  __syncwarp();
  return turn + threadIdx.x / wavefront * wavefront;
}

static bool __all(bool vote) { return !memchr(exchange(vote), false, wavefront); }

// Each argument has its natural alignment.
template <typename T> static T unpack() {
  unpacked = (unpacked + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
  return *(const T*)(packed + unpacked - sizeof(T));
}

// Braces fix the order in which the arguments are read.
struct Call {
  template <typename... Ts> Call(void (*kernel)(Ts...), Ts... arguments) { kernel(arguments...); }
};

template <typename... Ts> static void call(void (*kernel)(Ts...)) {
  unpacked = 0;
  Call{kernel, unpack<Ts>()...};
}

template <auto kernel> static bool launch(unsigned blocks, unsigned lanes, unsigned width, const char* words, size_t size) {
  blockDim.x = lanes, wavefront = width, packed = words;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(barriers, 0, sizeof barriers), memset(has_ended, 0, sizeof has_ended);
    for (running = 0; running < lanes; running++) {
      ucontext_t* thread = &threads[running];
      getcontext(thread);
      thread->uc_stack = {stacks[running], 0, sizeof stacks[0]};
      thread->uc_link = &scheduler;
      makecontext(thread, +[] { call(kernel), running--, has_ended[threadIdx.x] = true; }, 0);
    }
    while (running)
      for (threadIdx.x = 0; threadIdx.x < lanes; threadIdx.x++)
        if (!has_ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
  }
  return unpacked == size;
}
