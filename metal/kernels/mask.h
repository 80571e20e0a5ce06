// The attention mask. A document is one stretch of tokens, so each query sees one stretch of keys
// and each key is seen by one stretch of queries; bisection finds their ends.
// `ids` holds `count` document ids for each batch row, and is read only if PACKED.

template <bool PACKED, int WINDOW, typename Pointer>
METAL_FUNC int first_key_seen(Pointer ids, int count, int batch, int place) {
  int low = metal::max(0, place - (WINDOW - 1));
  if (PACKED) {
    const int64_t row = int64_t(batch) * count;
    for (int high = place; low < high;) {
      const int middle = low + (high - low) / 2;
      if (ids[row + middle] == ids[row + place]) high = middle; else low = middle + 1;
    }
  }
  return low;
}

template <bool PACKED, int WINDOW, typename Pointer>
METAL_FUNC int last_query_seeing(Pointer ids, int count, int batch, int place) {
  int high = place + metal::min(count - 1 - place, WINDOW - 1);
  if (PACKED) {
    const int64_t row = int64_t(batch) * count;
    for (int low = place; low < high;) {
      const int middle = high - (high - low) / 2;
      if (ids[row + middle] == ids[row + place]) low = middle; else high = middle - 1;
    }
  }
  return high;
}

// A softmax's numerators, for a vector of scores of which those from `first` to `last` are seen.
// Scaling comes second: fused with the subtraction, it would leave the best score short of zero.
template <int N>
METAL_FUNC Floats<N> softmax_powers(Floats<N> scores, int first, int last, float best,
                                    float scale) {
  EACH(i, N) {
    const bool seen = i >= first && i <= last;
    scores.at[i] = seen ? metal::fast::exp((scores.at[i] - best) * scale) : 0.0f;
  }
  return scores;
}
