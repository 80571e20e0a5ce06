// Adds up the rows of `parts`. A threadgroup takes N columns, and each thread every GROUPth row.

constexpr int AT_ONCE = 8;  // Loads in flight: there are too few threads to hide their latency.
threadgroup float scratch[GROUP / 32];
const int index = int(thread_position_in_grid.x);
const int column = index / GROUP * N;
const int rows = parts_shape[0];

Floats<N> sum = filled<N>(0.0f);
for (int first_row = index % GROUP; first_row < rows; first_row += AT_ONCE * GROUP) {
  Floats<N> values[AT_ONCE];
  EACH(i, AT_ONCE) {
    const int row = metal::min(first_row + i * GROUP, rows - 1);
    values[i] = load_floats<N>(parts + int64_t(row) * parts_shape[1] + column);
  }
  EACH(i, AT_ONCE) {
    if (first_row + i * GROUP < rows) sum = plus_scaled(sum, values[i], 1.0f);
  }
}
EACH(i, N) sum.at[i] = wide_team_sum<GROUP>(sum.at[i], &scratch[0], index % GROUP);
if (index % GROUP == 0) store_floats(sums + column, sum);
