// Local response normalization; see LrnParams. All arrays are (N, height, width, channel_count).

// Returns, for each element of the vector at `i`, the sum of a * b over its neighborhood.
__device__ inline Vector sum_neighborhood_products(FloatArray a, FloatArray b, unsigned i,
                                                   int lane_count, int height, int width,
                                                   int channel_count, int pixel_radius,
                                                   int channel_radius) {
  Index4 index = unravel_index(i, height, width, channel_count);
  Region region =
      make_region(index, height, width, channel_count,
                  {max(index.h - pixel_radius, 0), min(index.h + pixel_radius + 1, height), 0},
                  {max(index.w - pixel_radius, 0), min(index.w + pixel_radius + 1, width), 0});
  Vector sum = {};
  FOR_EACH_CELL(h, w, region) {
    int offset = region.get_offset(h, w);
    if (channel_radius == 0) {
      Vector a_cell = a.load(offset, lane_count);
      Vector b_cell = b.load(offset, lane_count);
      FOR_EACH_LANE(k) sum.lane[k] += a_cell.lane[k] * b_cell.lane[k];
      continue;
    }
    for (int c = -min(channel_radius, index.c);
         c < min(lane_count + channel_radius, channel_count - index.c); ++c) {
      float product = a.get(offset + c) * b.get(offset + c);
      FOR_EACH_LANE(k) {
        if (c >= k - channel_radius && c <= k + channel_radius) sum.lane[k] += product;
      }
    }
  }
  return sum;
}

__device__ inline float compute_inverse_power(float base, float exponent) {
  return exp2f(-exponent * log2f(base));
}

// Writes bases = bias + alpha * (the neighborhood's sum of x^2), and y = x * bases^-beta.
KERNEL lrn_forward(int element_count, int lane_count, FloatArray x, int height, int width,
                   int channel_count, int pixel_radius, int channel_radius, float bias, float alpha,
                   float beta, FloatArray bases, FloatArray y) {
  FOR_EACH_VECTOR(i) {
    Vector vector = x.load(i, lane_count);
    Vector base = sum_neighborhood_products(x, x, i, lane_count, height, width, channel_count,
                                            pixel_radius, channel_radius);
    FOR_EACH_LANE(k) {
      base.lane[k] = bias + alpha * base.lane[k];
      vector.lane[k] *= compute_inverse_power(base.lane[k], beta);
    }
    bases.store(i, lane_count, base);
    y.store(i, lane_count, vector);
  }
}

// Writes ratios = dy * bases^-(beta + 1), which lrn_backward reads for each neighbor.
KERNEL compute_lrn_ratios(int element_count, int lane_count, FloatArray dy, FloatArray bases,
                          float beta, FloatArray ratios) {
  FOR_EACH_VECTOR(i) {
    Vector ratio = dy.load(i, lane_count);
    Vector base = bases.load(i, lane_count);
    FOR_EACH_LANE(k) ratio.lane[k] *= compute_inverse_power(base.lane[k], beta + 1);
    ratios.store(i, lane_count, ratio);
  }
}

// Writes dx = ratios * bases - factor * x * (the neighborhood's sum of x * ratios), where `factor`
// is 2 * alpha * beta.
KERNEL lrn_backward(int element_count, int lane_count, FloatArray x, int height, int width,
                    int channel_count, int pixel_radius, int channel_radius, float factor,
                    FloatArray bases, FloatArray ratios, FloatArray dx) {
  FOR_EACH_VECTOR(i) {
    Vector sum = sum_neighborhood_products(x, ratios, i, lane_count, height, width, channel_count,
                                           pixel_radius, channel_radius);
    Vector vector = x.load(i, lane_count);
    Vector base = bases.load(i, lane_count);
    Vector ratio = ratios.load(i, lane_count);
    FOR_EACH_LANE(k) {
      vector.lane[k] = ratio.lane[k] * base.lane[k] - factor * vector.lane[k] * sum.lane[k];
    }
    dx.store(i, lane_count, vector);
  }
}
