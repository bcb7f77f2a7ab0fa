// Top-k over each row of scores (groups, length). One kernel sorts runs of 512 keys, and a second
// merges them by computing each key's rank. `keys` is (groups, run_count * 512).

constexpr int kRunLength = 512;
constexpr u64 kExcludedKey = ~0ull;

// Returns a distinct key that is smaller for a higher score, and then for a lower index.
__device__ inline u64 make_sort_key(float score, int index) {
  unsigned bits = __float_as_uint(score == 0 ? 0.0f : score);
  return u64(bits >> 31 ? bits : ~bits & 0x7fffffffu) << 32 | unsigned(index);
}

// Sorts one run per block, by counting each key's smaller keys. NaN scores, scores at or below
// score_threshold, and columns from count[0] on are excluded, and sort last.
KERNEL THREADS(512) sort_score_runs(const float* scores, int length, const int* count,
                                    float score_threshold, int run_count, u64* keys) {
  __shared__ u64 unsorted_keys[kRunLength];
  __shared__ int key_count;
  int thread = threadIdx.x;
  int column = blockIdx.x % run_count * kRunLength + thread;
  if (thread == 0) key_count = 0;
  __syncthreads();
  if (column < get_valid_count(count, length)) {
    int index = blockIdx.x / run_count * length + column;
    float score = scores[index];
    if (score == score && !(score <= score_threshold)) {
      unsorted_keys[atomicAdd(&key_count, 1)] = make_sort_key(score, index);
    }
  }
  __syncthreads();
  u64 key = thread < key_count ? unsorted_keys[thread] : kExcludedKey;
  int rank = thread < key_count ? 0 : thread;
  for (int other = 0, stop = thread < key_count ? key_count : 0; other < stop; ++other) {
    rank += unsorted_keys[other] < key;
  }
  keys[blockIdx.x * kRunLength + rank] = key;
}

// Returns how many keys in the sorted runs are below `key`. The result is exact while it is below
// max_count. Eight runs are bisected together, so that their loads overlap.
__device__ inline int count_smaller_keys(u64 key, const u64* keys, int run_count, int max_count) {
  int smaller_count = 0;
  for (int first_run = 0; first_run < run_count && smaller_count < max_count; first_run += 8) {
    int positions[8] = {};
    auto is_smaller = [&](int k, int offset) {
      return keys[min(first_run + k, run_count - 1) * kRunLength + positions[k] + offset] < key;
    };
    for (int step = kRunLength / 2; step > 0; step /= 2) {
      FOR_EACH_LANE(k) positions[k] += is_smaller(k, step - 1) ? step : 0;
    }
    FOR_EACH_LANE(k) {
      smaller_count += first_run + k < run_count ? positions[k] + is_smaller(k, 0) : 0;
    }
  }
  return smaller_count;
}

// Writes the index of each key at its rank in indices (groups, capacity), which starts as all -1.
// There is one thread per key, and one more per group to write counts (groups,).
KERNEL merge_score_runs(int thread_count, const u64* keys, int run_count, int capacity,
                        int* indices, int* counts) {
  FOR_EACH_INDEX(i, thread_count) {
    int length = run_count * kRunLength;
    int group = i / (length + 1), position = i % (length + 1);
    const u64* group_keys = keys + group * length;
    if (position == length) {
      counts[group] =
          min(count_smaller_keys(kExcludedKey, group_keys, run_count, capacity), capacity);
    } else if (group_keys[position] != kExcludedKey && position % kRunLength < capacity) {
      int rank = count_smaller_keys(group_keys[position], group_keys, run_count, capacity);
      if (rank < capacity)
        indices[group * capacity + rank] = int(group_keys[position] & 0xffffffffu);
    }
  }
}
