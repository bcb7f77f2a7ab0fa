// RoIAlign and CropAndResize, which both interpolate bilinearly. x and dx are (batch_size, height,
// width, channel_count), rois is (R, 5), and y and dy are (R, pooled_h, pooled_w, channel_count).

// The evenly spaced samples of one RoIAlign bin along one axis, in cells.
struct AlignSamples {
  float start, step;
  int count;
};

// A `sampling_ratio` of 0 takes one sample per cell.
__device__ inline AlignSamples get_align_samples(float low, float high, float spatial_scale,
                                                 int bin, int bin_count, int sampling_ratio,
                                                 int map_length) {
  float start = low * spatial_scale;
  float length = high * spatial_scale - start;
  float bin_size = (length > 1 ? length : 1.0f) / float(bin_count);
  int count = sampling_ratio                 ? sampling_ratio
              : bin_size < float(map_length) ? int(ceilf(bin_size))
                                             : map_length;
  return {start + float(bin) * bin_size, bin_size / float(count), count};
}

// Returns the weight of the cell before (tap 0) or after (tap 1) a sample, and writes its index to
// `cell`.
__device__ inline float get_tap_weight(AlignSamples samples, int sample, int tap, int map_length,
                                       int& cell) {
  float position = samples.start + (float(sample) + 0.5f) * samples.step;
  cell = 0;
  if (!(position >= -1 && position <= float(map_length))) return 0;
  position = position < 0                       ? 0.0f
             : position > float(map_length - 1) ? float(map_length - 1)
                                                : position;
  cell = min(int(position) + tap, map_length - 1);
  float fraction = position - float(int(position));
  return (tap ? fraction : 1 - fraction) / float(samples.count);
}

// The single sample of one CropAndResize output along one axis.
struct CropSample {
  int count;  // 1, or 0 outside the feature map.
  int low_cell, high_cell;
  float cell_fraction;  // From 0 at low_cell to 1 at high_cell.
  float roi_fraction;   // From 0 at the RoI's start to 1 at its end.
};

__device__ inline CropSample get_crop_sample(float low, float high, float spatial_scale, int index,
                                             int sample_count, int map_length) {
  float roi_fraction = sample_count > 1 ? float(index) / float(sample_count - 1) : 0.5f;
  float length = high - low;
  // Measured from the nearer end, so that rounding cannot move a sample on the map's edge off it.
  float position =
      (roi_fraction < 0.5f ? low + roi_fraction * length : high + (roi_fraction - 1) * length) *
      spatial_scale;
  if (!(position >= 0 && position <= float(map_length - 1))) return {};
  int low_cell = max(min(int(position), map_length - 2), 0);
  return {1, low_cell, min(low_cell + 1, map_length - 1), position - float(low_cell), roi_fraction};
}

__device__ inline float get_tap_weight(CropSample sample, int, int tap, int, int& cell) {
  cell = tap ? sample.high_cell : sample.low_cell;
  return tap ? sample.cell_fraction : 1 - sample.cell_fraction;
}

// If dx is null, writes the weighted sum of the taps to the vector of y at `i`. Otherwise y holds
// the top's gradient, which is added to dx at the taps.
template <class Samples>
__device__ inline void interpolate_bin(unsigned i, int lane_count, FloatArray x, int batch_size,
                                       int height, int width, int channel_count, float image_index,
                                       Samples y_samples, Samples x_samples, FloatArray y,
                                       float* dx) {
  Vector top = {};
  if (dx) top = y.load(i, lane_count);
  bool has_image = image_index >= 0 && image_index < batch_size;
  for (int y_tap = 0; has_image && y_tap < 2 * y_samples.count; ++y_tap) {
    int h, w;
    float row_weight = get_tap_weight(y_samples, y_tap / 2, y_tap % 2, height, h);
    for (int x_tap = 0; x_tap < 2 * x_samples.count; ++x_tap) {
      float weight = row_weight * get_tap_weight(x_samples, x_tap / 2, x_tap % 2, width, w);
      if (weight == 0) continue;
      int offset =
          ((int(image_index) * height + h) * width + w) * channel_count + i % channel_count;
      if (dx) {
        FOR_EACH_LANE(k) {
          if (k < lane_count && top.lane[k] != 0) atomicAdd(dx + offset + k, weight * top.lane[k]);
        }
      } else {
        Vector cell = x.load(offset, lane_count);
        FOR_EACH_LANE(k) top.lane[k] += weight * cell.lane[k];
      }
    }
  }
  if (!dx) y.store(i, lane_count, top);
}

// RoIAlign's forward pass if dx is null, else its backward pass.
KERNEL roi_align(int element_count, int lane_count, FloatArray x, int batch_size, int height,
                 int width, int channel_count, const float* rois, float spatial_scale,
                 int sampling_ratio, int pooled_h, int pooled_w, FloatArray y, float* dx) {
  FOR_EACH_VECTOR(i) {
    Index4 index = unravel_index(i, pooled_h, pooled_w, channel_count);
    const float* roi = rois + 5 * index.n;
    interpolate_bin(
        i, lane_count, x, batch_size, height, width, channel_count, roi[0],
        get_align_samples(roi[2], roi[4], spatial_scale, index.h, pooled_h, sampling_ratio, height),
        get_align_samples(roi[1], roi[3], spatial_scale, index.w, pooled_w, sampling_ratio, width),
        y, dx);
  }
}

// CropAndResize's forward pass if dx is null, else its backward pass to the feature map.
KERNEL crop_and_resize(int element_count, int lane_count, FloatArray x, int batch_size, int height,
                       int width, int channel_count, const float* rois, float spatial_scale,
                       int pooled_h, int pooled_w, FloatArray y, float* dx) {
  FOR_EACH_VECTOR(i) {
    Index4 index = unravel_index(i, pooled_h, pooled_w, channel_count);
    const float* roi = rois + 5 * index.n;
    interpolate_bin(i, lane_count, x, batch_size, height, width, channel_count, roi[0],
                    get_crop_sample(roi[2], roi[4], spatial_scale, index.h, pooled_h, height),
                    get_crop_sample(roi[1], roi[3], spatial_scale, index.w, pooled_w, width), y,
                    dx);
  }
}

// Writes CropAndResize's gradient with respect to the RoIs to drois (R, 5). One block per RoI.
KERNEL THREADS(256) crop_and_resize_backward_rois(int lane_count, FloatArray x, int batch_size,
                                                  int height, int width, int channel_count,
                                                  const float* rois, float spatial_scale,
                                                  int pooled_h, int pooled_w, FloatArray dy,
                                                  float* drois) {
  const float* roi = rois + 5 * blockIdx.x;
  unsigned crop_size = pooled_h * pooled_w * channel_count;
  bool has_image = roi[0] >= 0 && roi[0] < batch_size;
  float corner_gradients[4] = {};
  for (unsigned i = threadIdx.x * lane_count; has_image && i < crop_size;
       i += blockDim.x * lane_count) {
    Index4 index = unravel_index(i, pooled_h, pooled_w, channel_count);
    CropSample row = get_crop_sample(roi[2], roi[4], spatial_scale, index.h, pooled_h, height);
    CropSample column = get_crop_sample(roi[1], roi[3], spatial_scale, index.w, pooled_w, width);
    if (!row.count || !column.count) continue;
    index.n = int(roi[0]);
    Region image = make_region(index, height, width, channel_count, {}, {});
    Vector top_left = x.load(image.get_offset(row.low_cell, column.low_cell), lane_count);
    Vector top_right = x.load(image.get_offset(row.low_cell, column.high_cell), lane_count);
    Vector bottom_left = x.load(image.get_offset(row.high_cell, column.low_cell), lane_count);
    Vector bottom_right = x.load(image.get_offset(row.high_cell, column.high_cell), lane_count);
    Vector gradient = dy.load(blockIdx.x * crop_size + i, lane_count);
    float x_gradient = 0, y_gradient = 0;
    FOR_EACH_LANE(k) {
      float top_difference = top_right.lane[k] - top_left.lane[k];
      float mixed_difference = bottom_right.lane[k] - bottom_left.lane[k] - top_difference;
      x_gradient += gradient.lane[k] * (top_difference + mixed_difference * row.cell_fraction);
      y_gradient += gradient.lane[k] * (bottom_left.lane[k] - top_left.lane[k] +
                                        mixed_difference * column.cell_fraction);
    }
    corner_gradients[0] += x_gradient * (1 - column.roi_fraction);
    corner_gradients[1] += y_gradient * (1 - row.roi_fraction);
    corner_gradients[2] += x_gradient * column.roi_fraction;
    corner_gradients[3] += y_gradient * row.roi_fraction;
  }
  float* out = drois + 5 * blockIdx.x;
  if (threadIdx.x == 0) out[0] = 0;
  UNROLLED for (int k = 0; k < 4; ++k) {
    float sum = sum_block(corner_gradients[k]);
    if (threadIdx.x == 0) out[1 + k] = spatial_scale * sum;
  }
}
