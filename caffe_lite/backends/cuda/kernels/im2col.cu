// im2col and col2im, for convolutions that run without cuDNN.
//
// `columns` is (groups, row_count, kernel_h * kernel_w, group_channel_count). Its rows are the
// output pixels from `first_pixel` on, counted over (N, output_h, output_w).

// Copies the convolution windows of x (N, height, width, channel_count) to `columns`.
KERNEL im2col(int element_count, FloatArray x, int height, int width, int channel_count,
              int kernel_h, int kernel_w, int stride_h, int stride_w, int pad_h, int pad_w,
              int dilation_h, int dilation_w, int output_h, int output_w, int first_pixel,
              int row_count, int group_channel_count, FloatArray columns) {
  FOR_EACH_INDEX(i, element_count) {
    // The axes are: group, row, kernel tap, channel.
    Index4 entry = unravel_index(i, row_count, kernel_h * kernel_w, group_channel_count);
    Index4 output = unravel_index(first_pixel + entry.h, output_h, output_w, 1);
    int h = output.h * stride_h - pad_h + entry.w / kernel_w * dilation_h;
    int w = output.w * stride_w - pad_w + entry.w % kernel_w * dilation_w;
    bool is_inside = h >= 0 && h < height && w >= 0 && w < width;
    int channel = entry.n * group_channel_count + entry.c;
    columns.set(i, is_inside
                       ? x.get(((output.n * height + h) * width + w) * channel_count + channel)
                       : 0.0f);
  }
}

// Adds `columns` to dx (N, height, width, channel_count). Each element of dx gathers its own terms,
// so the sum needs no atomics.
KERNEL col2im(int element_count, FloatArray dx, int height, int width, int channel_count,
              int kernel_h, int kernel_w, int stride_h, int stride_w, int pad_h, int pad_w,
              int dilation_h, int dilation_w, int output_h, int output_w, int first_pixel,
              int row_count, int group_channel_count, const float* columns) {
  FOR_EACH_INDEX(i, element_count) {
    Index4 input = unravel_index(i, height, width, channel_count);
    float sum = 0;
    for (int tap_h = 0; tap_h < kernel_h; ++tap_h) {
      int window_y = input.h + pad_h - tap_h * dilation_h;
      if (window_y < 0 || window_y % stride_h || window_y / stride_h >= output_h) continue;
      for (int tap_w = 0; tap_w < kernel_w; ++tap_w) {
        int window_x = input.w + pad_w - tap_w * dilation_w;
        if (window_x < 0 || window_x % stride_w || window_x / stride_w >= output_w) continue;
        int row = (input.n * output_h + window_y / stride_h) * output_w + window_x / stride_w -
                  first_pixel;
        if (row < 0 || row >= row_count) continue;
        int tap =
            ((input.c / group_channel_count * row_count + row) * kernel_h + tap_h) * kernel_w +
            tap_w;
        sum += columns[tap * group_channel_count + input.c % group_channel_count];
      }
    }
    dx.set(i, dx.get(i) + sum);
  }
}
