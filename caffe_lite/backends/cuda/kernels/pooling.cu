// Max and average pooling. x and dx are (N, height, width, channel_count), and y and dy are
// (N, output_h, output_w, channel_count). A thread processes one vector of channels of one pixel.

// Returns the input cells under the window at `output_index`.
__device__ inline Span get_window_span(int output_index, int kernel, int stride, int pad,
                                       int input_length) {
  int low = output_index * stride - pad;
  int high = min(low + kernel, input_length + pad);
  return {max(low, 0), min(high, input_length), high - low};
}

// Returns the output cells whose windows contain `input_index`.
__device__ inline Span find_covering_windows(int input_index, int kernel, int stride, int pad,
                                             int output_length) {
  int padded_index = input_index + pad;
  return {padded_index < kernel ? 0 : (padded_index - kernel) / stride + 1,
          min(padded_index / stride + 1, output_length), 0};
}

// Writes each window's maximum or mean to y.
KERNEL pool_forward(int element_count, int lane_count, FloatArray x, int height, int width,
                    int channel_count, int kernel_h, int kernel_w, int stride_h, int stride_w,
                    int pad_h, int pad_w, int output_h, int output_w, int is_average,
                    FloatArray y) {
  FOR_EACH_VECTOR(i) {
    Index4 output = unravel_index(i, output_h, output_w, channel_count);
    Region window = make_region(output, height, width, channel_count,
                                get_window_span(output.h, kernel_h, stride_h, pad_h, height),
                                get_window_span(output.w, kernel_w, stride_w, pad_w, width));
    Vector result = {};
    if (is_average) {
      FOR_EACH_CELL(h, w, window) {
        Vector cell = x.load(window.get_offset(h, w), lane_count);
        FOR_EACH_LANE(k) result.lane[k] += cell.lane[k];
      }
      FOR_EACH_LANE(k) result.lane[k] *= window.get_inverse_area();
    } else {
      int argmax[8];
      result = find_maxima(x, lane_count, window, argmax);
    }
    y.store(i, lane_count, result);
  }
}

// Returns a bit for each lane in which the vector at `candidate_offset` is the window's first
// maximum.
__device__ inline unsigned get_argmax_lanes(FloatArray x, int lane_count, const Region& window,
                                            int candidate_offset) {
  Vector candidate = x.load(candidate_offset, lane_count);
  unsigned lane_mask = (1u << lane_count) - 1;
  FOR_EACH_CELL(h, w, window) {
    int offset = window.get_offset(h, w);
    Vector cell = x.load(offset, lane_count);
    FOR_EACH_LANE(k) {
      if (offset < candidate_offset ? cell.lane[k] >= candidate.lane[k]
                                    : cell.lane[k] > candidate.lane[k]) {
        lane_mask &= ~(1u << k);
      }
    }
    if (!lane_mask) return 0;
  }
  return lane_mask;
}

// Writes dx. Each of its elements gathers its own terms, so it needs no clearing and no atomics.
KERNEL pool_backward(int element_count, int lane_count, FloatArray x, int height, int width,
                     int channel_count, int kernel_h, int kernel_w, int stride_h, int stride_w,
                     int pad_h, int pad_w, int output_h, int output_w, int is_average,
                     FloatArray dy, FloatArray dx) {
  FOR_EACH_VECTOR(i) {
    Index4 input = unravel_index(i, height, width, channel_count);
    Region outputs =
        make_region(input, output_h, output_w, channel_count,
                    find_covering_windows(input.h, kernel_h, stride_h, pad_h, output_h),
                    find_covering_windows(input.w, kernel_w, stride_w, pad_w, output_w));
    Vector sum = {};
    FOR_EACH_CELL(h, w, outputs) {
      Region window = make_region(input, height, width, channel_count,
                                  get_window_span(h, kernel_h, stride_h, pad_h, height),
                                  get_window_span(w, kernel_w, stride_w, pad_w, width));
      unsigned lane_mask = is_average ? ~0u : get_argmax_lanes(x, lane_count, window, i);
      Vector gradient = dy.load(outputs.get_offset(h, w), lane_count);
      float weight = is_average ? window.get_inverse_area() : 1.0f;
      FOR_EACH_LANE(k) if (lane_mask >> k & 1) sum.lane[k] += gradient.lane[k] * weight;
    }
    dx.store(i, lane_count, sum);
  }
}
