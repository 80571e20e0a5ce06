// Each thread adds the squares of its share of x to a running sum of its own.

const int index = int(thread_position_in_grid.x);
const int64_t size = int64_t(count_rows(&x_shape[0], x_ndim)) * x_shape[x_ndim - 1];
const int64_t stride = int64_t(threads_per_grid.x) * N;

float sum = earlier[index];
for (int64_t start = int64_t(index) * N; start < size; start += stride) {
  const Floats<N> values = load_floats<N>(x + start);
  sum += inner_product(values, values);
}
sums[index] = sum;
