// Softmax and the losses. Scores are (outer, class_count, inner_count), and a thread processes all
// classes at one (outer, inner) position.

__device__ inline int get_first_class_offset(unsigned position, int class_count, int inner_count) {
  return position / inner_count * class_count * inner_count + position % inner_count;
}

// Writes the softmax of x over the classes to y.
KERNEL softmax_forward(int position_count, const float* x, int class_count, int inner_count,
                       float* y) {
  FOR_EACH_INDEX(i, position_count) {
    int offset = get_first_class_offset(i, class_count, inner_count);
    float max_logit = x[offset], sum = 0;
    for (int c = 1; c < class_count; ++c) max_logit = fmaxf(max_logit, x[offset + c * inner_count]);
    for (int c = 0; c < class_count; ++c) {
      float exponential = expf(x[offset + c * inner_count] - max_logit);
      y[offset + c * inner_count] = exponential;
      sum += exponential;
    }
    for (int c = 0; c < class_count; ++c) y[offset + c * inner_count] /= sum;
  }
}

// Writes dx = y * (dy - dot(y, dy)), with the dot product over the classes.
KERNEL softmax_backward(int position_count, const float* y, const float* dy, int class_count,
                        int inner_count, float* dx) {
  FOR_EACH_INDEX(i, position_count) {
    int offset = get_first_class_offset(i, class_count, inner_count);
    float dot = 0;
    for (int c = 0; c < class_count; ++c) {
      dot += y[offset + c * inner_count] * dy[offset + c * inner_count];
    }
    for (int c = 0; c < class_count; ++c) {
      dx[offset + c * inner_count] =
          y[offset + c * inner_count] * (dy[offset + c * inner_count] - dot);
    }
  }
}

// Returns whether `position` precedes the padding: it is below multiplier * row_count[0], or below
// `multiplier` if row_count is null. See DeviceCount.
__device__ inline bool is_valid_position(unsigned position, int multiplier, const int* row_count) {
  return position < unsigned(row_count ? multiplier * row_count[0] : multiplier);
}

// Writes each position's cross-entropy, and its gradient with respect to the logits. `labels`,
// `losses` and `counted_mask` are (outer, inner_count). A label that is not a class gives NaN.
KERNEL compute_softmax_loss(int position_count, const float* probabilities, const float* labels,
                            float ignore_label, int multiplier, const int* row_count,
                            int class_count, int inner_count, float* losses, float* gradients,
                            int* counted_mask) {
  const float min_probability = 1.17549435e-38f;  // FLT_MIN
  FOR_EACH_INDEX(i, position_count) {
    int offset = get_first_class_offset(i, class_count, inner_count);
    bool is_counted = is_valid_position(i, multiplier, row_count) && labels[i] != ignore_label;
    float label = truncf(labels[i]);
    float label_probability = make_nan();
    for (int c = 0; c < class_count; ++c) {
      float probability = probabilities[offset + c * inner_count];
      if (label == c) label_probability = probability;
      gradients[offset + c * inner_count] = is_counted ? probability - float(label == c) : 0.0f;
    }
    losses[i] =
        is_counted
            ? -logf(label_probability < min_probability ? min_probability : label_probability)
            : 0.0f;
    counted_mask[i] = is_counted;
  }
}

// Writes each logit's binary cross-entropy and its gradient. All arrays are (element_count,).
KERNEL compute_sigmoid_loss(int element_count, const float* logits, const float* labels,
                            float ignore_label, int multiplier, const int* row_count, float* losses,
                            float* gradients, int* counted_mask) {
  FOR_EACH_INDEX(i, element_count) {
    bool is_counted =
        is_valid_position(i, multiplier, row_count) && truncf(labels[i]) != ignore_label;
    bool is_positive = logits[i] >= 0;
    float exponential = expf(-fabsf(logits[i]));
    losses[i] =
        is_counted ? logits[i] * (float(is_positive) - labels[i]) + log1pf(exponential) : 0.0f;
    gradients[i] =
        is_counted ? (is_positive ? 1.0f : exponential) / (1 + exponential) - labels[i] : 0.0f;
    counted_mask[i] = is_counted;
  }
}

// Writes each element's smooth L1 loss, and its gradient with respect to `predictions`. All arrays
// are (element_count,), and the weights may be null.
KERNEL compute_smooth_l1_loss(int element_count, float sigma_squared, int multiplier,
                              const int* row_count, float* losses, float* gradients,
                              const float* predictions, const float* targets,
                              const float* inside_weights, const float* outside_weights) {
  FOR_EACH_INDEX(i, element_count) {
    float inside_weight = inside_weights ? inside_weights[i] : 1.0f;
    float outside_weight = outside_weights ? outside_weights[i] : 1.0f;
    float difference = (predictions[i] - targets[i]) * inside_weight;
    float gradient = difference * sigma_squared;
    gradient = gradient > 1 ? 1.0f : gradient < -1 ? -1.0f : gradient;
    bool is_valid = is_valid_position(i, multiplier, row_count);
    losses[i] = is_valid
                    ? outside_weight * gradient * (difference - gradient * (0.5f / sigma_squared))
                    : 0.0f;
    gradients[i] = is_valid ? outside_weight * inside_weight * gradient : 0.0f;
  }
}

// Writes factor * sum(x) to out[0], in one block. If `divisor` is not null, the sum is also divided
// by max(multiplier * sum(counts), 1), which divisor[0] receives. A null `counts` sums to 1.
KERNEL THREADS(1024) reduce_sum(int element_count, const float* x, float factor, int multiplier,
                                int counts_length, const int* counts, float* divisor, float* out) {
  float sum = 0, count_sum = 0;
  _Pragma("unroll 8") FOR_EACH_INDEX(i, element_count) sum += x[i];
  _Pragma("unroll 8") FOR_EACH_INDEX(i, counts_length) count_sum += counts[i];
  sum = sum_block(sum);
  count_sum = counts ? sum_block(count_sum) : 1.0f;
  if (threadIdx.x > 0) return;
  float denominator = 1.0f;
  if (divisor) {
    denominator = fmaxf(count_sum * multiplier, 1);
    divisor[0] = denominator;
  }
  out[0] = sum * factor / denominator;
}

// Writes x * sign * loss_weight[0] / divisor[0].
KERNEL scale_loss_gradient(int element_count, const float* x, float sign, const float* loss_weight,
                           const float* divisor, float* out) {
  float scale = loss_weight[0] * sign / divisor[0];
  FOR_EACH_INDEX(i, element_count) out[i] = x[i] * scale;
}
