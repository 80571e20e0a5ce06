// The queries' gradient, walking the keys as attention.metal does. Also writes `means`, each row's
// weighted mean of its weights' gradients, for attention_backward_kv.metal.

#include "mask.h"
#include "tile.h"

const int queries = q_shape[1];
const int keys = k_shape[1];
const int past = keys - queries;
const Tile tile = tile_of<LANES, ROWS>(int(thread_position_in_grid.x), HEADS, queries);
if (tile.batch >= q_shape[0]) return;

Floats<8> query[ROWS];
Floats<8> incoming[ROWS];
Floats<8> grad[ROWS];
float log_sum[ROWS];
float mean[ROWS];
int first[ROWS];
EACH(r, ROWS) {
  const int token = metal::min(tile.own + r, tile.last);
  const int64_t row = row_of(tile, queries, HEADS, token, tile.head);
  query[r] = scaled(load_columns<WIDTH>(q, row, tile), SCALE);
  incoming[r] = load_columns<WIDTH>(dout, row, tile);
  mean[r] = team_sum<LANES>(inner_product(incoming[r], load_columns<WIDTH>(out, row, tile)));
  log_sum[r] = log_sums[row];
  first[r] = first_key_seen<PACKED, WINDOW>(documents, keys, tile.batch, past + token);
  grad[r] = filled<8>(0.0f);
}

const int first_key =
    first_key_seen<PACKED, WINDOW>(documents, keys, tile.batch, past + tile.first);
for (int place = first_key; place <= past + tile.last; ++place) {
  const int64_t row = row_of(tile, keys, KV_HEADS, place, tile.head / (HEADS / KV_HEADS));
  const Floats<8> key = load_columns<WIDTH>(k, row, tile);
  const Floats<8> value = load_columns<WIDTH>(v, row, tile);
  EACH(r, ROWS) {
    const float score = team_sum<LANES>(inner_product(query[r], key));
    const float dweight = team_sum<LANES>(inner_product(incoming[r], value));
    const bool seen = place >= first[r] && place <= past + tile.own + r;
    const float weight = seen ? metal::fast::exp(score - log_sum[r]) : 0.0f;
    grad[r] = plus_scaled(grad[r], key, weight * (dweight - mean[r]));
  }
}

EACH(r, ROWS) {
  if (tile.own + r > tile.last || tile.column >= WIDTH) continue;
  const int64_t row = row_of(tile, queries, HEADS, tile.own + r, tile.head);
  store_floats(dq + row * WIDTH + tile.column, scaled(grad[r], SCALE));
  if (tile.column == 0) means[row] = mean[r];
}
