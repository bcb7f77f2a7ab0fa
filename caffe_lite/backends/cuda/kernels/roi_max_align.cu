// The RoIAlign variant that takes the maximum of each bin's samples; see MaxAlignParams. x and dx
// are (batch_size, height, width, channel_count), and rois is (R, 5). y, dy and argmax are
// (R, pooled_h, pooled_w, channel_count).

// The bins of a RoI along one axis, in cells.
struct MaxAlignAxis {
  float start, bin_size;
  int tap_count, samples_per_axis, map_length;

  __device__ float get_sample_position(int bin, int sample) const {
    float position =
        (float(bin) + (float(sample) + 0.5f) / float(samples_per_axis)) * bin_size + start;
    return position < float(map_length - 1) ? position : float(map_length - 1);
  }

  // Returns the weight of one of the cells around `position`, and writes its index to `cell`.
  __device__ float get_tap_weight(float position, int tap, int& cell) const {
    int low_cell = int(position);
    cell = min(max(low_cell + tap + 1 - tap_count / 2, 0), map_length - 1);
    float fraction = position - float(low_cell);
    if (tap_count == 2) return tap ? fraction : float(min(low_cell + 1, map_length - 1)) - position;
    // Keys' cubic kernel with a = -1, by the distances to the two cells that enclose the sample.
    float near = tap < 2 ? fraction : 1 - fraction;
    float far = tap < 2 ? 1 - fraction : fraction;
    return tap > 0 && tap < 3 ? 1 - near * near * (1 + far) : -near * far * far;
  }
};

// `corners` points to the RoI's x1 or y1.
__device__ inline MaxAlignAxis make_max_align_axis(const float* corners, float spatial_scale,
                                                   float pad_ratio, int tap_count,
                                                   int samples_per_axis, int bin_count,
                                                   int map_length) {
  float pad = (corners[2] - corners[0] + 1) * pad_ratio;
  float start = (corners[0] - pad) * spatial_scale;
  float end = (corners[2] + pad) * spatial_scale;
  float max_end = float(round_to_cell(float(map_length) / spatial_scale, 1) - 1);
  start = start > 0 ? start : 0.0f;
  float length = (end < max_end ? end : max_end) - start + 1;
  return {start, (length > 1 ? length : 1.0f) / float(bin_count), tap_count, samples_per_axis,
          map_length};
}

// Writes each bin's first maximal sample to y, and that sample's index to argmax.
KERNEL roi_max_align_forward(int element_count, int lane_count, FloatArray x, int batch_size,
                             int height, int width, int channel_count, const float* rois,
                             float spatial_scale, float pad_ratio, int tap_count,
                             int samples_per_axis, int pooled_h, int pooled_w, FloatArray y,
                             byte* argmax) {
  FOR_EACH_VECTOR(i) {
    Index4 index = unravel_index(i, pooled_h, pooled_w, channel_count);
    const float* roi = rois + 5 * index.n;
    MaxAlignAxis y_axis = make_max_align_axis(roi + 2, spatial_scale, pad_ratio, tap_count,
                                              samples_per_axis, pooled_h, height);
    MaxAlignAxis x_axis = make_max_align_axis(roi + 1, spatial_scale, pad_ratio, tap_count,
                                              samples_per_axis, pooled_w, width);
    Vector maxima = {};
    int max_samples[8] = {};
    for (int sample = 0;
         roi[0] >= 0 && roi[0] < batch_size && sample < samples_per_axis * samples_per_axis;
         ++sample) {
      float row = y_axis.get_sample_position(index.h, sample / samples_per_axis);
      float column = x_axis.get_sample_position(index.w, sample % samples_per_axis);
      Vector value = {};
      for (int y_tap = 0; y_tap < tap_count; ++y_tap) {
        int h, w;
        float row_weight = y_axis.get_tap_weight(row, y_tap, h);
        for (int x_tap = 0; x_tap < tap_count; ++x_tap) {
          float weight = row_weight * x_axis.get_tap_weight(column, x_tap, w);
          Vector cell = x.load(((int(roi[0]) * height + h) * width + w) * channel_count + index.c,
                               lane_count);
          FOR_EACH_LANE(k) value.lane[k] += cell.lane[k] * weight;
        }
      }
      FOR_EACH_LANE(k) {
        if (!sample || value.lane[k] > maxima.lane[k] || value.lane[k] != value.lane[k]) {
          maxima.lane[k] = value.lane[k];
          max_samples[k] = sample;
        }
      }
    }
    y.store(i, lane_count, maxima);
    FOR_EACH_LANE(k) if (k < lane_count) argmax[i + k] = max_samples[k];
  }
}

// Adds dy to the zeroed dx. A thread owns one channel of one row of dx, so that its sums have a
// fixed order.
KERNEL roi_max_align_backward(int thread_count, float* dx, int height, int width,
                              int channel_count, const float* rois, int roi_count,
                              float spatial_scale, float pad_ratio, int tap_count,
                              int samples_per_axis, int pooled_h, int pooled_w, FloatArray dy,
                              const byte* argmax) {
  FOR_EACH_INDEX(i, thread_count) {
    Index4 index = unravel_index(i, height, 1, channel_count);
    float* dx_row = dx + i / channel_count * width * channel_count + index.c;
    for (int r = 0; r < roi_count; ++r) {
      const float* roi = rois + 5 * r;
      if (!(roi[0] >= index.n && roi[0] < index.n + 1)) continue;
      MaxAlignAxis y_axis = make_max_align_axis(roi + 2, spatial_scale, pad_ratio, tap_count,
                                                samples_per_axis, pooled_h, height);
      MaxAlignAxis x_axis = make_max_align_axis(roi + 1, spatial_scale, pad_ratio, tap_count,
                                                samples_per_axis, pooled_w, width);
      for (int y_sample = 0; y_sample < pooled_h * samples_per_axis; ++y_sample) {
        float row =
            y_axis.get_sample_position(y_sample / samples_per_axis, y_sample % samples_per_axis);
        float row_weight = 0;
        for (int y_tap = 0, h; y_tap < tap_count && fabsf(row - float(index.h)) < 2; ++y_tap) {
          float weight = y_axis.get_tap_weight(row, y_tap, h);
          if (h == index.h) row_weight += weight;
        }
        for (int bin = 0; row_weight != 0 && bin < pooled_w; ++bin) {
          int offset =
              ((r * pooled_h + y_sample / samples_per_axis) * pooled_w + bin) * channel_count +
              index.c;
          if (argmax[offset] / samples_per_axis != y_sample % samples_per_axis) continue;
          float column = x_axis.get_sample_position(bin, argmax[offset] % samples_per_axis);
          float gradient = dy.get(offset) * row_weight;
          for (int x_tap = 0, w; x_tap < tap_count; ++x_tap) {
            float weight = x_axis.get_tap_weight(column, x_tap, w);
            dx_row[w * channel_count] += gradient * weight;
          }
        }
      }
    }
  }
}
