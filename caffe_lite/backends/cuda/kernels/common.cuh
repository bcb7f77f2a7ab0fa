// Types, loops and helpers that all kernels share. backends/ops/ specifies each operation.
//
// Kernels use only what tests/support/cuda_on_cpu.h can emulate: one-dimensional launches, static
// shared memory, __syncthreads and atomics. They compile with --fmad=false, so that IoU and bin
// edges round as they do on the CPU.
//
// Arrays are C-contiguous, and feature maps are NHWC. launcher.py fills a parameter named
// `<array>_pitch` with the distance in elements between the rows of that array.

typedef unsigned long long u64;
typedef unsigned char byte;

#define KERNEL extern "C" __global__ void
// Declares the block size of a kernel that uses shared memory or barriers.
#define THREADS(count) __launch_bounds__(count)
#define UNROLLED _Pragma("unroll")

// Grid-stride loops. No array has 2^31 elements or more.
#define GRID_STRIDE_LOOP(i, count, step)                                                   \
  for (unsigned i = (blockIdx.x * blockDim.x + threadIdx.x) * (step); i < unsigned(count); \
       i += gridDim.x * blockDim.x * (step))
#define FOR_EACH_INDEX(i, count) GRID_STRIDE_LOOP(i, count, 1)

// In a vectorized kernel, a thread processes `lane_count` consecutive elements: 8 where the sizes
// and alignments allow it, else 1. Arithmetic always covers 8 lanes, so that a Vector stays in
// registers.
#define FOR_EACH_VECTOR(i) GRID_STRIDE_LOOP(i, element_count, lane_count)
#define FOR_EACH_LANE(k) UNROLLED for (int k = 0; k < 8; ++k)

struct Vector {
  float lane[8];
};

// The unit of a 128-bit load or store.
struct alignas(16) Word4 {
  unsigned word[4];
};

__device__ inline float make_nan() { return __uint_as_float(0x7fc00000u); }

// Returns the bits of the nearest bf16, with ties to even.
__device__ inline unsigned round_to_bf16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

// An array of float32 or, if the lowest bit of its address is set, of bf16. The kernels that take
// one are memory-bound, so a branch costs less than compiling a kernel for each mix of dtypes.
struct FloatArray {
  u64 address;

  __device__ explicit operator bool() const { return address != 0; }
  __device__ bool is_bf16() const { return address & 1; }
  __device__ float* as_float32() const { return (float*)address; }
  __device__ unsigned short* as_bf16() const { return (unsigned short*)(address - 1); }

  __device__ float get(unsigned i) const {
    return is_bf16() ? __uint_as_float(unsigned(as_bf16()[i]) << 16) : as_float32()[i];
  }

  __device__ void set(unsigned i, float value) const {
    if (is_bf16()) {
      as_bf16()[i] = round_to_bf16(value);
    } else {
      as_float32()[i] = value;
    }
  }

  __device__ Vector load(unsigned i, int lane_count) const {
    Vector vector = {};
    if (lane_count == 1) {
      vector.lane[0] = get(i);
    } else if (is_bf16()) {
      Word4 pairs = *(const Word4*)(as_bf16() + i);
      FOR_EACH_LANE(k) {
        unsigned pair = pairs.word[k / 2];
        vector.lane[k] = __uint_as_float(k % 2 ? pair & 0xffff0000u : pair << 16);
      }
    } else {
      Word4 low = *(const Word4*)(as_float32() + i);
      Word4 high = *(const Word4*)(as_float32() + i + 4);
      FOR_EACH_LANE(k) vector.lane[k] = __uint_as_float(k < 4 ? low.word[k % 4] : high.word[k % 4]);
    }
    return vector;
  }

  __device__ void store(unsigned i, int lane_count, const Vector& vector) const {
    Word4 low = {}, high = {};
    if (lane_count == 1) {
      set(i, vector.lane[0]);
    } else if (is_bf16()) {
      FOR_EACH_LANE(k) low.word[k / 2] |= round_to_bf16(vector.lane[k]) << k % 2 * 16;
      *(Word4*)(as_bf16() + i) = low;
    } else {
      FOR_EACH_LANE(k) (k < 4 ? low : high).word[k % 4] = __float_as_uint(vector.lane[k]);
      *(Word4*)(as_float32() + i) = low;
      *(Word4*)(as_float32() + i + 4) = high;
    }
  }
};

// An index into a four-dimensional array, named after the axes of an NHWC feature map.
struct Index4 {
  int n, h, w, c;
};

__device__ inline Index4 unravel_index(unsigned i, int height, int width, int channel_count) {
  unsigned pixel = i / channel_count;
  unsigned row = pixel / width;
  return {int(row / height), int(row % height), int(pixel % width), int(i % channel_count)};
}

__device__ inline bool is_in_range(int index, int length) { return index >= 0 && index < length; }

// Returns the number of valid rows: count[0] clamped to the capacity, or all rows if it is null.
__device__ inline int get_valid_count(const int* count, int capacity) {
  return count ? max(min(count[0], capacity), 0) : capacity;
}

// Returns the sum of every thread's value to thread 0, added in a fixed order. The block size must
// be a multiple of 32.
__device__ inline float sum_block(float value) {
  __shared__ float values[1024];
  int thread = threadIdx.x;
  values[thread] = value;
  __syncthreads();
  for (int t = thread + 32; thread < 32 && t < blockDim.x; t += 32) values[thread] += values[t];
  __syncthreads();
  value = 0;
  for (int t = 0; thread == 0 && t < 32; ++t) value += values[t];
  __syncthreads();
  return value;
}

// Returns element `index` of the SplitMix64 sequence seeded by `rng_key`, in [0, 1).
__device__ inline float generate_uniform(u64 rng_key, unsigned index) {
  u64 z = rng_key + (index + 1ull) * 0x9E3779B97F4A7C15ull;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return float(int(z >> 40)) * (1.0f / (1 << 24));
}
