// Just enough of CUDA to run n_ratio.cu on a CPU. Each thread of a block is a fibre that runs until its next
// barrier. They are resumed in a new random order each time, so a missing barrier gives wrong results.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x) : x(x) {}
};
using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorDivergentBarrier };

static dim3 threadIdx(0), blockIdx(0);

namespace fibres {
static ucontext_t scheduler;
static std::vector<ucontext_t> threads;
static std::function<void()> kernel;
static unsigned finished;
static void run() {
  kernel();
  ++finished;
}
}  // namespace fibres

inline void __syncthreads() { swapcontext(&fibres::threads[threadIdx.x], &fibres::scheduler); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorDivergentBarrier ? "only some threads reached a barrier" : "invalid configuration";
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  if (grid.x == 0 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  constexpr size_t kStack = 1 << 15;
  std::vector<char> stacks(kStack * block.x);
  std::vector<unsigned> order(block.x);
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random(0);
  fibres::threads.resize(block.x);
  fibres::kernel = [&] { kernel(*static_cast<Argument*>(arguments[0])); };

  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    for (unsigned thread = 0; thread < block.x; ++thread) {
      ucontext_t& context = fibres::threads[thread];
      getcontext(&context);
      context.uc_stack.ss_sp = &stacks[kStack * thread];
      context.uc_stack.ss_size = kStack;
      context.uc_link = &fibres::scheduler;
      makecontext(&context, fibres::run, 0);
    }
    for (fibres::finished = 0; fibres::finished == 0;) {
      std::shuffle(order.begin(), order.end(), random);
      for (unsigned thread : order) {
        threadIdx.x = thread;
        swapcontext(&fibres::scheduler, &fibres::threads[thread]);
      }
    }
    if (fibres::finished != block.x) return cudaErrorDivergentBarrier;
  }
  return cudaSuccess;
}
