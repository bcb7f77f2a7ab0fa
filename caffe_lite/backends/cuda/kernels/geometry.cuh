// Boxes, and rectangular regions of a feature map.

struct alignas(16) Box {
  float x1, y1, x2, y2;
};

// Follows py-faster-rcnn's order of operations. Matching uses T = double, as ties decide labels.
template <class T>
__device__ inline T compute_iou(const Box& a, const Box& b) {
  T width = T(fminf(a.x2, b.x2)) - T(fmaxf(a.x1, b.x1)) + 1;
  T height = T(fminf(a.y2, b.y2)) - T(fmaxf(a.y1, b.y1)) + 1;
  if (!(width > 0 && height > 0)) return 0;
  T area_sum = (T(a.x2) - T(a.x1) + 1) * (T(a.y2) - T(a.y1) + 1) +
               (T(b.x2) - T(b.x1) + 1) * (T(b.y2) - T(b.y1) + 1);
  T iou = width * height / (area_sum - width * height);
  return iou > 0 ? iou : 0;  // Maps NaN to 0.
}

// Returns coordinate * scale, rounded half away from zero. NaN and huge values become +-2^24.
__device__ inline int round_to_cell(float coordinate, float scale) {
  float scaled = coordinate * scale;
  int magnitude = fabsf(scaled) < (1 << 24) ? int(roundf(fabsf(scaled))) : 1 << 24;
  return scaled < 0 ? -magnitude : magnitude;
}

// The cells [start, stop) along one axis. `padded_length` also counts the padding.
struct Span {
  int start, stop, padded_length;
};

// A rectangle of cells in one image, at one vector of channels.
struct Region {
  int origin, row_stride, column_stride;
  Span rows, columns;

  __device__ int get_offset(int h, int w) const {
    return origin + h * row_stride + w * column_stride;
  }

  __device__ float get_inverse_area() const {
    return 1.0f / float(max(rows.padded_length * columns.padded_length, 1));
  }
};

#define FOR_EACH_CELL(h, w, region)                          \
  for (int h = region.rows.start; h < region.rows.stop; ++h) \
    for (int w = region.columns.start; w < region.columns.stop; ++w)

// Returns a region of image index.n, at channel index.c.
__device__ inline Region make_region(Index4 index, int height, int width, int channel_count,
                                     Span rows, Span columns) {
  return {index.n * height * width * channel_count + index.c, width * channel_count, channel_count,
          rows, columns};
}

// Returns each lane's first maximum in the region, or NaN if it has one, and writes the offset of
// the vector that holds it to `argmax`. An empty region gives 0 and -1.
__device__ inline Vector find_maxima(FloatArray x, int lane_count, const Region& region,
                                     int (&argmax)[8]) {
  Vector maxima = {};
  FOR_EACH_LANE(k) argmax[k] = -1;
  FOR_EACH_CELL(h, w, region) {
    Vector cell = x.load(region.get_offset(h, w), lane_count);
    FOR_EACH_LANE(k) {
      if (argmax[k] < 0 || cell.lane[k] > maxima.lane[k] || cell.lane[k] != cell.lane[k]) {
        argmax[k] = region.get_offset(h, w);
        maxima.lane[k] = cell.lane[k];
      }
    }
  }
  return maxima;
}
