// Anchors, matching against the ground truth, and box coding. `im_info` starts with the image's
// height, width and scale.

__device__ inline Box load_box(const float* rows, int pitch, int index) {
  const float* row = rows + index * pitch;
  return {row[0], row[1], row[2], row[3]};
}

// Shifts base_anchors (anchor_count, 4) to every cell, into out (height, width, anchor_count, 4).
KERNEL generate_anchors(int element_count, const float* base_anchors, int anchor_count, int width,
                        float stride, float* out) {
  FOR_EACH_INDEX(i, element_count) {
    // The axes are: row, column, anchor, coordinate.
    Index4 index = unravel_index(i, width, anchor_count, 4);
    out[i] = float(index.c % 2 ? index.n : index.h) * stride + base_anchors[index.w * 4 + index.c];
  }
}

// Sets inside_mask (box_count,) where a box extends at most `border` pixels beyond the image.
KERNEL compute_inside_mask(int box_count, const Box* boxes, const float* im_info, float border,
                           bool* inside_mask) {
  FOR_EACH_INDEX(i, box_count) {
    Box box = boxes[i];
    inside_mask[i] = box.x1 >= -border && box.y1 >= -border && box.x2 < im_info[1] + border &&
                     box.y2 < im_info[0] + border;
  }
}

// Flattens scores (cells, anchor_count) into out (box_count,), with NaN where the box's width or
// height is below min_size times the image's scale.
KERNEL mask_small_box_scores(int box_count, const float* scores, int scores_pitch, int anchor_count,
                             const Box* boxes, const float* im_info, float min_size, float* out) {
  FOR_EACH_INDEX(i, box_count) {
    Box box = boxes[i];
    bool is_large = box.x2 - box.x1 + 1 >= im_info[2] * min_size &&
                    box.y2 - box.y1 + 1 >= im_info[2] * min_size;
    out[i] = is_large ? scores[i / anchor_count * scores_pitch + i % anchor_count] : make_nan();
  }
}

// Writes the bits of each ground-truth box's best IoU to the zeroed best_iou_bits (gt_capacity,).
// Positive doubles are ordered as their bits are, so an integer atomicMax finds the maximum.
KERNEL find_best_gt_ious(int box_count, const Box* boxes, const bool* valid_mask,
                         const float* gt_boxes, int gt_boxes_pitch, int gt_capacity,
                         const int* gt_count, u64* best_iou_bits) {
  int valid_gt_count = get_valid_count(gt_count, gt_capacity);
  FOR_EACH_INDEX(i, box_count) {
    for (int g = 0; valid_mask[i] && g < valid_gt_count; ++g) {
      double iou = compute_iou<double>(boxes[i], load_box(gt_boxes, gt_boxes_pitch, g));
      if (iou > 0) atomicMax(best_iou_bits + g, u64(__double_as_longlong(iou)));
    }
  }
}

enum MatchPriority { BOTH, FOREGROUND, BACKGROUND };

// Writes each box's best ground-truth box to matched_gt_indices (box_count,), and the foreground
// and background flags to candidate_mask (2, box_count). If best_iou_bits is not null, a box that
// attains a ground-truth box's best IoU is foreground too.
KERNEL match_boxes(int box_count, const Box* boxes, const bool* valid_mask, const float* gt_boxes,
                   int gt_boxes_pitch, int gt_capacity, const int* gt_count,
                   const u64* best_iou_bits, double min_foreground_iou, double min_background_iou,
                   double max_background_iou, int priority, int* matched_gt_indices,
                   bool* candidate_mask) {
  int valid_gt_count = get_valid_count(gt_count, gt_capacity);
  FOR_EACH_INDEX(i, box_count) {
    double max_iou = 0;
    int matched_index = -1;
    bool is_foreground = false;
    for (int g = 0; valid_mask[i] && g < valid_gt_count; ++g) {
      double iou = compute_iou<double>(boxes[i], load_box(gt_boxes, gt_boxes_pitch, g));
      is_foreground = is_foreground || (best_iou_bits && iou > 0 &&
                                        u64(__double_as_longlong(iou)) == best_iou_bits[g]);
      if (g == 0 || iou > max_iou) {
        max_iou = iou;
        matched_index = g;
      }
    }
    is_foreground = is_foreground || (matched_index >= 0 && max_iou >= min_foreground_iou);
    bool is_background =
        valid_mask[i] && max_iou >= min_background_iou && max_iou < max_background_iou;
    matched_gt_indices[i] = matched_index;
    candidate_mask[i] = is_foreground && !(is_background && priority == BACKGROUND);
    candidate_mask[box_count + i] = is_background && !(is_foreground && priority == FOREGROUND);
  }
}

// Writes deltas (R, 4) from each box to its matched ground-truth box, or zeros if it has none. In
// this and the decoding kernels, a thread processes one axis of one box.
KERNEL encode_boxes(int thread_count, const float* boxes, int boxes_pitch, const float* gt_boxes,
                    int gt_boxes_pitch, int gt_capacity, const int* matched_gt_indices,
                    float* deltas) {
  FOR_EACH_INDEX(i, thread_count) {
    int row = i / 2, axis = i % 2;
    int offset = 4 * row + axis;
    deltas[offset] = deltas[offset + 2] = 0;
    if (!is_in_range(matched_gt_indices[row], gt_capacity)) continue;
    const float* box = boxes + row * boxes_pitch + axis;
    const float* target = gt_boxes + matched_gt_indices[row] * gt_boxes_pitch + axis;
    float length = box[2] - box[0] + 1;
    float target_length = target[2] - target[0] + 1;
    deltas[offset] = ((target[0] + 0.5f * target_length) - (box[0] + 0.5f * length)) / length;
    deltas[offset + 2] = logf(target_length / length);
  }
}

// Clips to [0, max_value]. Unlike fminf and fmaxf it keeps NaN, so that the box fails the size
// test.
__device__ inline float clip_coordinate(float value, float max_value) {
  value = value > max_value ? max_value : value;
  return value < 0 ? 0.0f : value;
}

// Applies the deltas of one axis to a box's `low` and `high` coordinates, and clips them.
__device__ inline void decode_axis(float center_delta, float log_scale, float max_value,
                                   int inclusive, float& low, float& high) {
  float length = high - low + 1;
  float center = center_delta * length + (low + 0.5f * length);
  float half_length = 0.5f * (expf(log_scale) * length);
  low = clip_coordinate(center - half_length, max_value);
  high = clip_coordinate(center + half_length - inclusive, max_value);
}

// Applies `deltas` to `boxes` and clips the result to the image. All three arrays are (R, 4).
KERNEL decode_boxes(int thread_count, const float* boxes, const float* deltas, const float* im_info,
                    int inclusive, float* out) {
  FOR_EACH_INDEX(i, thread_count) {
    int axis = i % 2;
    int offset = i / 2 * 4 + axis;
    float low = boxes[offset], high = boxes[offset + 2];
    decode_axis(deltas[offset], deltas[offset + 2], im_info[1 - axis] - 1, inclusive, low, high);
    out[offset] = low;
    out[offset + 2] = high;
  }
}

// Writes a box in the original image to out (D, 4) for each of pair_indices (D,), which are
// roi_index * class_count + class_index. rois is (roi_count, 5), deltas is (roi_count,
// box_class_count, 4) or null, delta_statistics is (2, statistics_length) of means and standard
// deviations, and image_frames is (batch_size, 6) of a height, a width and four factors.
KERNEL decode_rois(int thread_count, const float* rois, int roi_count, const float* deltas,
                   int box_class_count, const float* delta_statistics, int statistics_length,
                   const float* image_frames, int batch_size, const int* pair_indices,
                   int class_count, int inclusive, float* out) {
  FOR_EACH_INDEX(i, thread_count) {
    int pair_index = pair_indices[i / 2];
    int axis = i % 2;
    int roi_index = pair_index / class_count;
    float low = 0, high = 0;
    if (pair_index >= 0 && roi_index < roi_count) {
      const float* roi = rois + 5 * roi_index;
      const float* frame =
          image_frames + 6 * (roi[0] >= 0 && roi[0] < batch_size ? int(roi[0]) : 0);
      low = roi[1 + axis] * frame[2 + axis];
      high = roi[3 + axis] * frame[4 + axis];
      if (deltas) {
        int box_class = min(pair_index % class_count, box_class_count - 1);
        const float* delta = deltas + (roi_index * box_class_count + box_class) * 4 + axis;
        const float* mean = delta_statistics + 4 * box_class % statistics_length + axis;
        decode_axis(delta[0] * mean[statistics_length] + mean[0],
                    delta[2] * mean[statistics_length + 2] + mean[2], frame[1 - axis] - 1,
                    inclusive, low, high);
      }
    }
    out[i / 2 * 4 + axis] = low;
    out[i / 2 * 4 + axis + 2] = high;
  }
}
