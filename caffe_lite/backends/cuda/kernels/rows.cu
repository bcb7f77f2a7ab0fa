// Sampling, gathering and scattering rows. Lists of indices are padded with -1, and their counts
// stay on the device.

// Writes -uniform(rng_key, box_index) where candidate_mask (2, box_count) is set, else NaN, so that
// top-k over sampling_keys samples without replacement.
KERNEL generate_sampling_keys(int element_count, const bool* candidate_mask, int box_count,
                              const u64* rng_key, float* sampling_keys) {
  FOR_EACH_INDEX(i, element_count) {
    sampling_keys[i] =
        candidate_mask[i] ? -generate_uniform(rng_key[0], i % box_count) : make_nan();
  }
}

// Writes the sampled foreground boxes, then the background boxes, to indices (capacity,).
// ranked_indices (2, capacity) and ranked_counts (2,) are the top-k of the sampling keys. One extra
// thread writes category_counts (2,) and their sum.
KERNEL concatenate_samples(int thread_count, const int* ranked_indices, const int* ranked_counts,
                           int box_count, int max_foreground_count, int capacity, int* indices,
                           int* category_counts, int* sampled_count) {
  int foreground_count = min(ranked_counts[0], max_foreground_count);
  int background_count = min(ranked_counts[1], capacity - foreground_count);
  FOR_EACH_INDEX(i, thread_count) {
    int position = i;
    if (position == capacity) {
      category_counts[0] = foreground_count;
      category_counts[1] = background_count;
      sampled_count[0] = foreground_count + background_count;
    } else if (position < foreground_count) {
      indices[position] = ranked_indices[position];
    } else {
      indices[position] = position < foreground_count + background_count
                              ? ranked_indices[capacity + position - foreground_count] - box_count
                              : -1;
    }
  }
}

// Writes the first counts[g] indices of each list of `list_length`, list after list, to indices
// (thread_count - 1,). The last thread writes their number.
KERNEL pack_indices(int thread_count, const int* counts, int list_count, int list_length,
                    int* indices, int* total_count) {
  FOR_EACH_INDEX(i, thread_count) {
    int position = i, list_start = 0, index = -1;
    for (int list = 0; list < list_count; ++list) {
      int count = get_valid_count(counts + list, list_length);
      if (position >= list_start && position < list_start + count) {
        index = list * list_length + position - list_start;
      }
      list_start += count;
    }
    if (position == thread_count - 1) {
      total_count[0] = min(list_start, position);
    } else {
      indices[position] = index;
    }
  }
}

// Writes the valid rows of two lists of boxes, then zeros, to boxes (first_capacity +
// second_capacity, 4), and marks the valid rows in valid_mask.
KERNEL concatenate_boxes(int element_count, const float* first, int first_pitch, int first_capacity,
                         const int* first_count, const float* second, int second_pitch,
                         int second_capacity, const int* second_count, float* boxes,
                         bool* valid_mask) {
  int split = get_valid_count(first_count, first_capacity);
  int stop = split + get_valid_count(second_count, second_capacity);
  FOR_EACH_INDEX(i, element_count) {
    int row = i / 4, coordinate = i % 4;
    boxes[i] = row < split  ? first[row * first_pitch + coordinate]
               : row < stop ? second[(row - split) * second_pitch + coordinate]
                            : 0.0f;
    if (coordinate == 0) valid_mask[row] = row < stop;
  }
}

// Writes rows[indices] to `out`, where rows is (row_count, width). Indices that are out of range,
// or from count[0] on, give fill_value. float32 rows are passed as their bits.
KERNEL gather_rows(int element_count, const int* rows, int rows_pitch, int row_count, int width,
                   const int* indices, const int* count, int fill_value, int* out, int out_pitch) {
  FOR_EACH_INDEX(i, element_count) {
    int position = i / width;
    int row = count && position >= count[0] ? -1 : indices[position];
    int value = is_in_range(row, row_count) ? rows[row * rows_pitch + i % width] : fill_value;
    out[position * out_pitch + i % width] = value;
  }
}

// Adds each of rows (M, width) at its index to the zeroed out (row_count, width). An index occurs
// at most twice, so the result does not depend on the order of the atomics.
KERNEL scatter_add_rows(int element_count, const float* rows, int width, const int* indices,
                        int row_count, float* out) {
  FOR_EACH_INDEX(i, element_count) {
    int row = indices[i / width];
    if (is_in_range(row, row_count)) atomicAdd(out + row * width + i % width, rows[i]);
  }
}

enum SampleDivisor { NONE, CATEGORY_COUNT, TOTAL_COUNT };

// Writes row 0 of values (2, width) to the sampled foreground rows of out (boxes, width) and row 1
// to the background rows, divided by the count that `divisor_type` selects.
KERNEL fill_sampled_rows(int element_count, const int* indices, const int* category_counts,
                         const float* values, int width, int divisor_type, float* out) {
  FOR_EACH_INDEX(i, element_count) {
    int position = i / width;
    int category = position >= category_counts[0];
    if (indices[position] < 0) continue;
    int divisor = divisor_type == TOTAL_COUNT      ? category_counts[0] + category_counts[1]
                  : divisor_type == CATEGORY_COUNT ? category_counts[category]
                                                   : 1;
    out[indices[position] * width + i % width] =
        values[category * width + i % width] / float(divisor);
  }
}

// Fills out (R, class_count, 4) with zeros, and each of rows (R, 4) at its label if that is above
// 0. With a row_stride of 0, one row serves all R.
KERNEL expand_by_class(int element_count, const float* rows, int row_stride, const float* labels,
                       int class_count, float* out) {
  FOR_EACH_INDEX(i, element_count) {
    // The axes are: row, unused, class, coordinate.
    Index4 index = unravel_index(i, 1, class_count, 4);
    out[i] = index.w > 0 && truncf(labels[index.n]) == index.w
                 ? rows[index.n * row_stride + index.c]
                 : 0.0f;
  }
}
