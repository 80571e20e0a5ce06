// The gradient of rms_norm.metal at x, the row that was normed. Each team takes several rows and
// writes their sum of the gain's gradient to its own row of `dgain`, so no atomics are needed.
// `dkept` is the gradient of what went through dropout.

#include "dropout.h"

threadgroup float scratch[GROUP / 32];
const int index = int(thread_position_in_grid.x);
const int rows = count_rows(&x_shape[0], x_ndim);
const int teams = int(threads_per_grid.x) / LANES;

#ifdef HAS_GAIN
Floats<N> gain_sums[CHUNKS];
EACH(chunk, CHUNKS) gain_sums[chunk] = filled<N>(0.0f);
#endif

for (int first_row = 0; first_row < rows; first_row += teams) {
  const int row = first_row + index / LANES;
  const int64_t start = int64_t(row) * WIDTH;
  Floats<N> values[CHUNKS];
  Floats<N> grads[CHUNKS];
  float squares = 0.0f;
  float overlap = 0.0f;
  EACH(chunk, CHUNKS) {
    const int column = (chunk * LANES + index % LANES) * N;
    const bool inside = row < rows && column < WIDTH;
    values[chunk] = inside ? load_floats<N>(x + start + column) : filled<N>(0.0f);
    grads[chunk] = inside ? load_floats<N>(dy + start + column) : filled<N>(0.0f);
    Floats<N> gained = grads[chunk];
#ifdef HAS_GAIN
    if (inside) gained = product(gained, load_floats<N>(gain + column));
#endif
    squares += inner_product(values[chunk], values[chunk]);
    overlap += inner_product(values[chunk], gained);
  }
  squares = wide_team_sum<LANES>(squares, &scratch[0], index % GROUP);
  overlap = wide_team_sum<LANES>(overlap, &scratch[0], index % GROUP);
  const float inverse_rms = metal::precise::rsqrt(squares / float(WIDTH) + EPS);
  const float pull = -overlap * inverse_rms * inverse_rms / float(WIDTH);

  EACH(chunk, CHUNKS) {
    const int column = (chunk * LANES + index % LANES) * N;
    if (row < rows && column < WIDTH) {
      Floats<N> grad = grads[chunk];
#ifdef HAS_GAIN
      gain_sums[chunk] = plus_scaled(gain_sums[chunk], product(grad, values[chunk]), inverse_rms);
      grad = product(grad, load_floats<N>(gain + column));
#endif
      grad = scaled(plus_scaled(grad, values[chunk], pull), inverse_rms);
#ifdef HAS_DTOTAL
      grad = plus_scaled(grad, load_floats<N>(dtotal + start + column), 1.0f);
#endif
      store_floats(dx + start + column, grad);
#ifdef HAS_SEED
      grad = after_dropout(grad, dropout_row_key(seed, row), column, THRESHOLD);
      store_floats(dkept + start + column, grad);
#endif
    }
  }
}

#ifdef HAS_GAIN
EACH(chunk, CHUNKS) {
  const int column = (chunk * LANES + index % LANES) * N;
  if (column < WIDTH) {
    store_floats(dgain + int64_t(index / LANES) * WIDTH + column, gain_sums[chunk]);
  }
}
#endif
