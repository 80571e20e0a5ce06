// y = dropout(x) over rows of WIDTH. Run on a gradient with the same seed, it is its own backward.

#include "dropout.h"

const int index = int(thread_position_in_grid.x);
const int row = index / (WIDTH / N);
const int column = index % (WIDTH / N) * N;
if (row < count_rows(&x_shape[0], x_ndim)) {
  const int64_t start = int64_t(index) * N;
  const uint row_key = dropout_row_key(seed, row);
  store_floats(y + start, after_dropout(load_floats<N>(x + start), row_key, column, THRESHOLD));
}
