// Rounds k and v (..., WIDTH) as `mx.quantize` does, into one row of `stored` for each of theirs:
// the keys' steps, the values' steps, then a scale and a bias for each SHARING entries of those.
// A team takes one such group.

#include "words.h"

constexpr int LANES = SHARING / 8;
constexpr int STEP_WORDS = 2 * WIDTH * BITS / 32;
constexpr float MOST = float((1 << BITS) - 1);
const int index = int(thread_position_in_grid.x);
const int rows = count_rows(&k_shape[0], k_ndim);
const int row = index / (2 * WIDTH / 8);
const int entry = index % (2 * WIDTH / 8) * 8;
const int64_t from = int64_t(metal::min(row, rows - 1)) * WIDTH + entry % WIDTH;
const Floats<8> entries = entry < WIDTH ? load_floats<8>(k + from) : load_floats<8>(v + from);

float high = entries.at[0];
float low = entries.at[0];
EACH(i, 8) {
  high = metal::max(high, entries.at[i]);
  low = metal::min(low, entries.at[i]);
}
high = team_max<LANES>(high);
low = -team_max<LANES>(-low);

// Step 0 is the end that is further from zero. The scale is stretched so that zero is a step too.
const bool starts_low = -low > high;
const float edge = starts_low ? low : high;
const float even = metal::max((high - low) / MOST, 1.0e-7f) * (starts_low ? 1.0f : -1.0f);
const float zero_at = metal::rint(edge / even);
const float scale = zero_at == 0.0f ? even : edge / zero_at;
const float bias = zero_at == 0.0f ? 0.0f : edge;

if (row < rows) {
  const int64_t start = int64_t(row) * ROW_WORDS;
  EACH(word, BITS / 4) {
    uint steps = 0u;
    EACH(i, 32 / BITS) {
      const float step = metal::rint((entries.at[word * 32 / BITS + i] - bias) / scale);
      steps |= uint(metal::min(metal::max(step, 0.0f), MOST)) << (i * BITS);
    }
    stored[start + entry * BITS / 32 + word] = steps;
  }
  if (index % LANES == 0) {
    const auto pair = as_numbers<T>(stored + start + STEP_WORDS) + entry / SHARING * 2;
    pair[0] = static_cast<T>(scale);
    pair[1] = static_cast<T>(bias);
  }
}
