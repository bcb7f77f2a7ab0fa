// Copies, transposes and elementwise operations. Unless stated, all arrays have `element_count`
// elements.

// Copies `source` to `out`, converting between float32 and bf16.
KERNEL copy(int element_count, int lane_count, FloatArray source, FloatArray out) {
  FOR_EACH_VECTOR(i) out.store(i, lane_count, source.load(i, lane_count));
}

// Copies source (M, source_width) to out (M, width), truncating each row or padding it with zeros.
KERNEL copy_resized_rows(int element_count, int lane_count, FloatArray source, int source_width,
                         int width, FloatArray out) {
  FOR_EACH_VECTOR(i) {
    int column = i % width;
    int offset = i / width * source_width + column;
    Vector vector = {};
    FOR_EACH_LANE(k) {
      if (k < lane_count && column + k < source_width) vector.lane[k] = source.get(offset + k);
    }
    out.store(i, lane_count, vector);
  }
}

// Writes a + b to `out`, which may be either of them.
KERNEL add(int element_count, int lane_count, FloatArray a, FloatArray b, FloatArray out) {
  FOR_EACH_VECTOR(i) {
    Vector sum = a.load(i, lane_count);
    Vector addend = b.load(i, lane_count);
    FOR_EACH_LANE(k) sum.lane[k] += addend.lane[k];
    out.store(i, lane_count, sum);
  }
}

// Transposes source (B, row_count, column_count) to out (B, column_count, row_count). A thread
// loads one vector, and consecutive threads store consecutive elements.
KERNEL transpose_vector_loads(int element_count, int lane_count, FloatArray source, int row_count,
                              int column_count, int accumulate, FloatArray out) {
  FOR_EACH_VECTOR(i) {
    // The axes are: matrix, unused, vector of columns, row.
    Index4 index = unravel_index(i / lane_count, 1, column_count / lane_count, row_count);
    Vector vector = source.load(
        (index.n * row_count + index.c) * column_count + index.w * lane_count, lane_count);
    FOR_EACH_LANE(k) if (k < lane_count) {
      int offset = (index.n * column_count + index.w * lane_count + k) * row_count + index.c;
      out.set(offset, accumulate ? out.get(offset) + vector.lane[k] : vector.lane[k]);
    }
  }
}

// The same transpose. Consecutive threads load consecutive elements, and each stores one vector.
KERNEL transpose_vector_stores(int element_count, int lane_count, FloatArray source, int row_count,
                               int column_count, int accumulate, FloatArray out) {
  FOR_EACH_VECTOR(i) {
    // The axes are: matrix, unused, vector of rows, column.
    Index4 index = unravel_index(i / lane_count, 1, row_count / lane_count, column_count);
    int offset = (index.n * column_count + index.c) * row_count + index.w * lane_count;
    Vector vector = accumulate ? out.load(offset, lane_count) : Vector{};
    FOR_EACH_LANE(k) if (k < lane_count) {
      vector.lane[k] +=
          source.get((index.n * row_count + index.w * lane_count + k) * column_count + index.c);
    }
    out.store(offset, lane_count, vector);
  }
}

// Writes x * scales + biases, then ReLU if `has_relu`. x and out are (M, channel_count). `scales`
// and `biases` are (channel_count,), and either may be null.
KERNEL apply_epilogue(int element_count, int lane_count, FloatArray x, int channel_count,
                      FloatArray scales, FloatArray biases, int has_relu, FloatArray out) {
  FOR_EACH_VECTOR(i) {
    Vector vector = x.load(i, lane_count);
    Vector scale = scales ? scales.load(i % channel_count, lane_count) : Vector{};
    Vector bias = biases ? biases.load(i % channel_count, lane_count) : Vector{};
    FOR_EACH_LANE(k) {
      float value = (scales ? vector.lane[k] * scale.lane[k] : vector.lane[k]) + bias.lane[k];
      vector.lane[k] = has_relu && value < 0 ? 0.0f : value;
    }
    out.store(i, lane_count, vector);
  }
}

// Sums each chunk of `chunk_size` rows of matrix (row_count, column_count) into one row of sums
// (chunks, column_count). A block covers 8 vectors of columns in one chunk, with 32 threads on
// each.
KERNEL THREADS(256) sum_row_chunks(int lane_count, FloatArray matrix, int row_count,
                                   int column_count, int chunk_size, int accumulate, float* sums) {
  __shared__ float partial_sums[32][64];
  int thread = threadIdx.x;
  int block_width = 8 * lane_count;
  int blocks_per_chunk = (column_count + block_width - 1) / block_width;
  int first_column = blockIdx.x % blocks_per_chunk * block_width;
  int chunk = blockIdx.x / blocks_per_chunk;
  int column = thread % 8 * lane_count;
  int chunk_rows = min(row_count - chunk * chunk_size, chunk_size);
  Vector sum = {};
  for (int row = thread / 8; first_column + column < column_count && row < chunk_rows; row += 32) {
    Vector vector =
        matrix.load((chunk * chunk_size + row) * column_count + first_column + column, lane_count);
    FOR_EACH_LANE(k) sum.lane[k] += vector.lane[k];
  }
  FOR_EACH_LANE(k) if (k < lane_count) partial_sums[thread / 8][column + k] = sum.lane[k];
  __syncthreads();
  if (thread < block_width && first_column + thread < column_count) {
    float* out = sums + chunk * column_count + first_column + thread;
    float column_sum = accumulate ? *out : 0.0f;
    for (int part = 0; part < 32; ++part) column_sum += partial_sums[part][thread];
    *out = column_sum;
  }
}

// Writes x where mask_source > 0, else x * negative_slope: ReLU's forward and backward passes.
KERNEL apply_relu_mask(int element_count, int lane_count, FloatArray mask_source, FloatArray x,
                       float negative_slope, FloatArray out) {
  FOR_EACH_VECTOR(i) {
    Vector mask = mask_source.load(i, lane_count);
    Vector vector = x.load(i, lane_count);
    FOR_EACH_LANE(k) {
      // Adding 0 turns -0 into +0.
      vector.lane[k] = mask.lane[k] > 0 ? vector.lane[k] : vector.lane[k] * negative_slope + 0.0f;
    }
    out.store(i, lane_count, vector);
  }
}

// Writes x * scale where the element's random number is at least `ratio`, else 0.
KERNEL apply_dropout(int element_count, FloatArray x, const u64* rng_key, float ratio, float scale,
                     FloatArray out) {
  FOR_EACH_INDEX(i, element_count) {
    out.set(i, x.get(i) * (generate_uniform(rng_key[0], i) >= ratio ? scale : 0.0f));
  }
}

// Occupies the device, so that the host can queue work that is then timed without gaps.
KERNEL THREADS(1) busy_wait(u64 cycle_count) {
  for (u64 start = clock64(); clock64() - start < cycle_count;) {
  }
}
