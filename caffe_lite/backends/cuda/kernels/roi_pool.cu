// RoI max pooling and position-sensitive RoI pooling. x and dx are (batch_size, height, width,
// channel_count), and rois is (R, 5). A RoI whose image index is out of range gives zeros.

// Returns the cells of one bin along one axis, for a RoI that extends from `low` to `high` pixels.
__device__ inline Span get_roi_bin_span(float low, float high, float spatial_scale, int bin,
                                        int bin_count, int map_length) {
  int first_cell = round_to_cell(low, spatial_scale);
  float bin_size =
      float(max(round_to_cell(high, spatial_scale) - first_cell + 1, 1)) / float(bin_count);
  int start = first_cell + int(floorf(float(bin) * bin_size));
  int stop = first_cell + int(ceilf(float(bin + 1) * bin_size));
  return {min(max(start, 0), map_length), min(max(stop, 0), map_length), 0};
}

// If dx is null, writes each bin's maximum to y (R, pooled_h, pooled_w, channel_count). Otherwise y
// holds the top's gradient, which is added to dx at each bin's maximum.
KERNEL roi_pool(int element_count, int lane_count, FloatArray x, int batch_size, int height,
                int width, int channel_count, const float* rois, float spatial_scale, int pooled_h,
                int pooled_w, FloatArray y, float* dx) {
  FOR_EACH_VECTOR(i) {
    Index4 index = unravel_index(i, pooled_h, pooled_w, channel_count);
    const float* roi = rois + 5 * index.n;
    Region bin = {};
    if (roi[0] >= 0 && roi[0] < batch_size) {
      index.n = int(roi[0]);
      bin = make_region(index, height, width, channel_count,
                        get_roi_bin_span(roi[2], roi[4], spatial_scale, index.h, pooled_h, height),
                        get_roi_bin_span(roi[1], roi[3], spatial_scale, index.w, pooled_w, width));
    }
    int argmax[8];
    Vector maxima = find_maxima(x, lane_count, bin, argmax);
    if (!dx) {
      y.store(i, lane_count, maxima);
      continue;
    }
    Vector dy = y.load(i, lane_count);
    FOR_EACH_LANE(k) if (k < lane_count && argmax[k] >= 0 && dy.lane[k] != 0) {
      atomicAdd(dx + argmax[k] + k, dy.lane[k]);
    }
  }
}

// In position-sensitive pooling, y and dy are (R, group_size, group_size, output_dim), and x has
// output_dim channels for each of the group_size * group_size bins.

struct BinSpan {
  int start, stop;
};

__device__ inline int clamp_bin_edge(float position, int map_length) {
  return position > 0 ? int(fminf(position, float(map_length))) : 0;
}

// `corners` points to the RoI's x1 or y1.
__device__ inline BinSpan get_ps_bin_span(const float* corners, float spatial_scale, int bin,
                                          int group_size, int map_length) {
  float start = float(round_to_cell(corners[0], 1)) * spatial_scale;
  float length = float(round_to_cell(corners[2], 1) + 1) * spatial_scale - start;
  float bin_size = (length > 0.1f ? length : 0.1f) / float(group_size);
  return {clamp_bin_edge(floorf(float(bin) * bin_size + start), map_length),
          clamp_bin_edge(ceilf(float(bin + 1) * bin_size + start), map_length)};
}

__device__ inline float get_inverse_bin_area(BinSpan rows, BinSpan columns) {
  return 1.0f / float(max((rows.stop - rows.start) * (columns.stop - columns.start), 1));
}

// Writes the mean of each bin, over that bin's channels, to y.
KERNEL ps_roi_pool_forward(int element_count, FloatArray x, int batch_size, int height, int width,
                           int channel_count, const float* rois, float spatial_scale,
                           int group_size, int output_dim, FloatArray y) {
  FOR_EACH_INDEX(i, element_count) {
    Index4 index = unravel_index(i, group_size, group_size, output_dim);
    const float* roi = rois + 5 * index.n;
    float sum = 0;
    if (roi[0] >= 0 && roi[0] < batch_size) {
      BinSpan rows = get_ps_bin_span(roi + 2, spatial_scale, index.h, group_size, height);
      BinSpan columns = get_ps_bin_span(roi + 1, spatial_scale, index.w, group_size, width);
      for (int h = rows.start; h < rows.stop; ++h) {
        for (int w = columns.start; w < columns.stop; ++w) {
          sum +=
              x.get(((int(roi[0]) * height + h) * width + w) * channel_count + i % channel_count);
        }
      }
      sum *= get_inverse_bin_area(rows, columns);
    }
    y.set(i, sum);
  }
}

// Adds dy to the zeroed dx. A thread owns one channel of one row of dx, so that its sums have a
// fixed order.
KERNEL ps_roi_pool_backward(int thread_count, float* dx, int height, int width, int channel_count,
                            const float* rois, int roi_count, float spatial_scale, int group_size,
                            int output_dim, FloatArray dy) {
  FOR_EACH_INDEX(i, thread_count) {
    Index4 index = unravel_index(i, height, 1, channel_count);
    float* dx_row = dx + i / channel_count * width * channel_count + index.c;
    for (int r = 0; r < roi_count; ++r) {
      const float* roi = rois + 5 * r;
      if (!(roi[0] >= index.n && roi[0] < index.n + 1)) continue;
      BinSpan rows = get_ps_bin_span(roi + 2, spatial_scale, index.c / output_dim / group_size,
                                     group_size, height);
      if (index.h < rows.start || index.h >= rows.stop) continue;
      BinSpan columns = get_ps_bin_span(roi + 1, spatial_scale, index.c / output_dim % group_size,
                                        group_size, width);
      float gradient = dy.get(r * channel_count + index.c) * get_inverse_bin_area(rows, columns);
      for (int w = columns.start; w < columns.stop; ++w) dx_row[w * channel_count] += gradient;
    }
  }
}
