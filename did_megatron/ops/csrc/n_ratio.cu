// The CUDA library: two kernels for a whole batch, with a thread block to a segment.
#include <cuda_runtime.h>

#include "n_ratio.h"

namespace {

constexpr int kLanes = 128;

struct Block {
  __device__ int lane() const { return threadIdx.x; }
  __device__ int size() const { return kLanes; }
  __device__ void sync() const { __syncthreads(); }

  // The caller must sync before it calls this again.
  __device__ did::Count sum_of_earlier_lanes(did::Count own) const {
    __shared__ did::Count sums[kLanes];
    sums[lane()] = own;
    sync();
    did::Count sum{0, 0};
    for (int earlier = 0; earlier < lane(); ++earlier) sum = sum + sums[earlier];
    return sum;
  }
};

__global__ void __launch_bounds__(kLanes) measure_kernel(did::Job job) {
  did::measure_segment(Block{}, job, blockIdx.x);
}

__global__ void __launch_bounds__(kLanes) fill_kernel(did::Job job) {
  did::Count* band = job.bands + blockIdx.x * job.cells_per_worker;
  for (int64_t segment = blockIdx.x; segment < job.segments; segment += job.workers) {
    did::fill_segment(Block{}, job, segment, band);
  }
}

const char* launch(void (*kernel)(did::Job), int64_t blocks, did::Job job, int device, void* stream) {
  void* arguments[] = {&job};
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    status = cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kLanes), arguments, 0,
                              static_cast<cudaStream_t>(stream));
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

extern "C" const char* did_n_ratio_measure(const did::Job* job, int device, void* stream) {
  return launch(measure_kernel, job->segments, *job, device, stream);
}

extern "C" const char* did_n_ratio_fill(const did::Job* job, int device, void* stream) {
  return launch(fill_kernel, job->workers, *job, device, stream);
}
