#ifndef SHARDLINE_CORE_KERNELS_HOST_DEVICE_H_
#define SHARDLINE_CORE_KERNELS_HOST_DEVICE_H_

// Marks a function that CUDA kernels call too.
#ifdef __CUDACC__
#define SHARDLINE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SHARDLINE_HOST_DEVICE inline
#endif

#endif  // SHARDLINE_CORE_KERNELS_HOST_DEVICE_H_
