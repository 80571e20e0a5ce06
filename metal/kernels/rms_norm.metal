// total = dropout(x) + residual; y = total / rms(total) * gain.
// A row is read once and stays in registers.

#include "dropout.h"

threadgroup float scratch[GROUP / 32];
const int index = int(thread_position_in_grid.x);
const int rows = count_rows(&x_shape[0], x_ndim);
const bool stores = index / LANES < rows;
const int row = metal::min(index / LANES, rows - 1);
const int64_t start = int64_t(row) * WIDTH;

#ifdef HAS_GAIN
// Where registers allow, gains are asked for first, so that a lone row waits for memory only once.
constexpr bool EARLY = CHUNKS <= 4;
Floats<N> gains[CHUNKS];
EACH(chunk, EARLY ? CHUNKS : 0) {
  gains[chunk] = load_floats<N>(gain + metal::min((chunk * LANES + index % LANES) * N, WIDTH - N));
}
#endif

Floats<N> values[CHUNKS];
float squares = 0.0f;
EACH(chunk, CHUNKS) {
  const int column = (chunk * LANES + index % LANES) * N;
  values[chunk] = column < WIDTH ? load_floats<N>(x + start + column) : filled<N>(0.0f);
#ifdef HAS_SEED
  values[chunk] = after_dropout(values[chunk], dropout_row_key(seed, row), column, THRESHOLD);
#endif
#ifdef HAS_RESIDUAL
  if (column < WIDTH) {
    // Rounded as it is stored, since the backward pass reads the stored sum.
    const Floats<N> other = load_floats<N>(residual + start + column);
    EACH(i, N) values[chunk].at[i] = float(T(values[chunk].at[i] + other.at[i]));
  }
#endif
  squares += inner_product(values[chunk], values[chunk]);
}
squares = wide_team_sum<LANES>(squares, &scratch[0], index % GROUP);
const float inverse_rms = metal::precise::rsqrt(squares / float(WIDTH) + EPS);

EACH(chunk, CHUNKS) {
  const int column = (chunk * LANES + index % LANES) * N;
  if (stores && column < WIDTH) {
    Floats<N> normed = scaled(values[chunk], inverse_rms);
#ifdef HAS_GAIN
    normed = product(normed, EARLY ? gains[chunk] : load_floats<N>(gain + column));
#endif
    store_floats(y + start + column, normed);
#ifdef HAS_RESIDUAL
    store_floats(total + start + column, values[chunk]);
#endif
  }
}
