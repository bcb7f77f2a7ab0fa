// Greedy non-maximum suppression of boxes (groups, box_count, 4), sorted by descending score.
//
// The boxes are decided in tiles of 256. `masks` is (groups, tile_count, box_count, 8): bit b of
// masks[g, t, i, w] is set if box i suppresses the later box 256 * t + 32 * w + b.

__device__ inline bool is_above_iou_threshold(const Box& a, const Box& b, float iou_threshold) {
  float width = fmaxf(fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1) + 1, 0);
  float intersection = width * fmaxf(fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1) + 1, 0);
  // The union is at least a's area. That bound rejects nearly all pairs without a division.
  float area = (a.x2 - a.x1 + 1) * (a.y2 - a.y1 + 1);
  return !(intersection < 0.999f * iou_threshold * area) &&
         compute_iou<float>(a, b) > iou_threshold;
}

// Writes the words of `masks` that scan_nms_masks reads. counts (groups,) gives each group's valid
// boxes. If labels (groups, box_count) is not null, only a box of the same label suppresses.
KERNEL compute_nms_masks(int word_count, const Box* boxes, const float* labels, int box_count,
                         int tile_count, const int* counts, float iou_threshold, unsigned* masks) {
  FOR_EACH_INDEX(i, word_count) {
    // The box index varies fastest, so that the threads of a warp compare with the same 32 boxes.
    Index4 index = unravel_index(i, tile_count, 8, box_count);
    int group = index.n, tile = index.h, word = index.w, box_index = index.c;
    int valid_count = get_valid_count(counts + group, box_count);
    int first_box = 256 * tile + 32 * word;
    if (256 * tile >= valid_count || box_index >= min(valid_count, 256 * tile + 256)) continue;
    const Box* group_boxes = boxes + group * box_count;
    Box box = group_boxes[box_index];
    unsigned bits = 0;
    for (int j = max(first_box, box_index + 1); j < min(first_box + 32, valid_count); ++j) {
      if (labels && labels[group * box_count + j] != labels[group * box_count + box_index])
        continue;
      if (is_above_iou_threshold(box, group_boxes[j], iou_threshold)) bits |= 1u << (j - first_box);
    }
    masks[((group * tile_count + tile) * box_count + box_index) * 8 + word] = bits;
  }
}

// Writes the kept boxes to indices (groups, capacity), padded with -1, and their number to
// kept_counts (groups,). One block per group. For each tile, all threads combine the masks of the
// boxes kept so far, one thread resolves the tile's remaining boxes in order, and all threads then
// append the survivors.
KERNEL THREADS(1024) scan_nms_masks(const unsigned* masks, int box_count, int tile_count,
                                    const int* counts, int capacity, int* indices,
                                    int* kept_counts) {
  __shared__ unsigned suppressed[8], survivors[8], intra_tile_masks[256 * 8];
  int thread = threadIdx.x, group = blockIdx.x;
  int group_offset = group * box_count;
  int valid_count = get_valid_count(counts + group, box_count);
  int kept_count = 0;
  indices += group * capacity;
  if (thread < 8) suppressed[thread] = 0;
  __syncthreads();
  for (int first_box = 0; first_box < valid_count && kept_count < capacity; first_box += 256) {
    const unsigned* tile_masks = masks + (group * tile_count + first_box / 256) * box_count * 8;
    int tile_size = min(valid_count - first_box, 256);
    unsigned bits = 0;
    _Pragma("unroll 8") for (int k = thread / 8; k < kept_count; k += 1024 / 8) {
      bits |= tile_masks[(indices[k] - group_offset) * 8 + thread % 8];
    }
    for (int word = thread; word < tile_size * 8; word += 1024) {
      intra_tile_masks[word] = tile_masks[first_box * 8 + word];
    }
    if (bits) atomicOr(suppressed + thread % 8, bits);
    __syncthreads();
    if (thread == 0) {
      unsigned alive[8];
      FOR_EACH_LANE(w) {
        alive[w] = ~suppressed[w] & unsigned((1ull << min(max(tile_size - 32 * w, 0), 32)) - 1);
        suppressed[w] = 0;
      }
      FOR_EACH_LANE(w) {
        for (unsigned pending = alive[w]; pending; pending &= (pending - 1) & alive[w]) {
          const unsigned* box_mask = intra_tile_masks + (32 * w + __ffs(pending) - 1) * 8;
          FOR_EACH_LANE(later) if (later >= w) alive[later] &= ~box_mask[later];
        }
        survivors[w] = alive[w];
      }
    }
    __syncthreads();
    FOR_EACH_LANE(w) {
      int rank = kept_count + __popc(survivors[w] & ((1u << thread % 32) - 1));
      if (thread / 32 == w && (survivors[w] >> thread % 32 & 1) && rank < capacity) {
        indices[rank] = group_offset + first_box + thread;
      }
      kept_count = min(kept_count + __popc(survivors[w]), capacity);
    }
    __syncthreads();
  }
  for (int k = kept_count + thread; k < capacity; k += 1024) indices[k] = -1;
  if (thread == 0) kept_counts[group] = kept_count;
}
