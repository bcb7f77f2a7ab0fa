// Gradient clipping and the weight update.

// Writes each block's part of the sum of x^2 to block_sums (blocks,).
KERNEL THREADS(256) sum_squares(int element_count, const float* x, float* block_sums) {
  float sum = 0;
  FOR_EACH_INDEX(i, element_count) sum += x[i] * x[i];
  sum = sum_block(sum);
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

// Writes base_scale * min(max_norm / norm, 1) to gradient_scale[0], in one block. The result is NaN
// if a loss is not finite.
KERNEL THREADS(256) compute_gradient_scale(int block_sum_count, const float* block_sums,
                                           float max_norm, float base_scale, int loss_count,
                                           const float* losses, float* gradient_scale) {
  float square_sum = 0, zero_or_nan = 0;
  FOR_EACH_INDEX(i, block_sum_count) square_sum += block_sums[i];
  FOR_EACH_INDEX(i, loss_count) zero_or_nan += losses[i] * 0;
  float norm = sqrtf(sum_block(square_sum));
  zero_or_nan = sum_block(zero_or_nan);
  if (threadIdx.x == 0) {
    gradient_scale[0] = (norm > max_norm ? base_scale * max_norm / norm : base_scale) + zero_or_nan;
  }
}

enum OptimizerType { SGD, NESTEROV, ADAGRAD, RMSPROP, ADADELTA, ADAM };

// Applies one solver step to `weights` and their history, which are all (element_count,). Only
// AdaDelta and Adam use `second_history`. `bf16_weights`, unless null, also receives the new
// weights. overflow_flag[0] is set to NaN if a new weight is not finite.
KERNEL update_weights(int element_count, int optimizer_type, float lr_multiplier, float l2_decay,
                      float l1_decay, float momentum, float square_decay, float delta,
                      const float* learning_rate, const float* gradient_scale,
                      const float* gradients, float* weights, float* history, float* second_history,
                      FloatArray bf16_weights, float* overflow_flag) {
  float scale = gradient_scale[0];
  float rate = learning_rate[0] * lr_multiplier;
  if (!(scale >= 0)) return;
  FOR_EACH_INDEX(i, element_count) {
    float weight = weights[i];
    float old_moment = history[i];
    float gradient =
        gradients[i] * scale + l2_decay * weight + l1_decay * float((weight > 0) - (weight < 0));
    float moment, step;
    if (optimizer_type == SGD || optimizer_type == NESTEROV) {
      moment = momentum * old_moment + rate * gradient;
      step = optimizer_type == SGD ? moment : (1 + momentum) * moment - momentum * old_moment;
    } else if (optimizer_type == ADADELTA) {
      moment = momentum * old_moment + (1 - momentum) * gradient * gradient;
      step = gradient * sqrtf((second_history[i] + delta) / (moment + delta));
      second_history[i] = momentum * second_history[i] + (1 - momentum) * step * step;
      step *= rate;
    } else if (optimizer_type == ADAM) {
      moment = momentum * old_moment + (1 - momentum) * gradient;
      second_history[i] =
          square_decay * second_history[i] + (1 - square_decay) * gradient * gradient;
      step = rate * moment / (sqrtf(second_history[i]) + delta);
    } else {
      moment = optimizer_type == ADAGRAD
                   ? old_moment + gradient * gradient
                   : square_decay * old_moment + (1 - square_decay) * gradient * gradient;
      step = rate * gradient / (sqrtf(moment) + delta);
    }
    history[i] = moment;
    weights[i] = weight - step;
    if (bf16_weights) bf16_weights.set(i, weight - step);
    if ((weight - step) * 0 != 0) overflow_flag[0] = make_nan();
  }
}
