// Conversion of a decoded image to a net's input.

// The two source pixels between which an output pixel lies, along one axis.
struct LinearTaps {
  int low, high;
  float high_weight;
};

__device__ inline LinearTaps find_linear_taps(int index, double step, int source_length) {
  double position = fmin(fmax((index + 0.5) * step - 0.5, 0.0), source_length - 1.0);
  int low = int(position);
  return {low, min(low + 1, source_length - 1), float(position - low)};
}

// Flips a (height, width, 3) BGR image, subtracts the means, and resizes it bilinearly into out
// (out_height, out_width, 3). The image is `byte_pixels`, or `float_pixels` if that is null. The
// steps are source pixels per output pixel.
KERNEL preprocess_image(int pixel_count, const byte* byte_pixels, const float* float_pixels,
                        int height, int width, int is_flipped, float blue_mean, float green_mean,
                        float red_mean, double step_y, double step_x, int out_width, float* out) {
  FOR_EACH_INDEX(i, pixel_count) {
    LinearTaps y = find_linear_taps(i / out_width, step_y, height);
    LinearTaps x = find_linear_taps(i % out_width, step_x, width);
    float means[3] = {blue_mean, green_mean, red_mean};
    UNROLLED for (int c = 0; c < 3; ++c) {
      auto load_centered = [&](int h, int w) {
        u64 offset = (u64(h) * width + (is_flipped ? width - 1 - w : w)) * 3 + c;
        return (byte_pixels ? float(byte_pixels[offset]) : float_pixels[offset]) - means[c];
      };
      auto interpolate_row = [&](int h) {
        return load_centered(h, x.low) * (1 - x.high_weight) +
               load_centered(h, x.high) * x.high_weight;
      };
      out[3 * i + c] =
          interpolate_row(y.low) * (1 - y.high_weight) + interpolate_row(y.high) * y.high_weight;
    }
  }
}
