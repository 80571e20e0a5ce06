// The keys' and values' gradients: a tile of keys walks the queries that see it. dk and dv are
// (B, keys, HEADS, WIDTH), so that query heads that share a key work side by side.

#include "mask.h"
#include "tile.h"

const int queries = q_shape[1];
const int keys = k_shape[1];
const int past = keys - queries;
const Tile tile = tile_of<LANES, ROWS>(int(thread_position_in_grid.x), HEADS, keys);
if (tile.batch >= q_shape[0]) return;

Floats<8> key[ROWS];
Floats<8> value[ROWS];
Floats<8> key_grad[ROWS];
Floats<8> value_grad[ROWS];
int last[ROWS];
EACH(r, ROWS) {
  const int token = metal::min(tile.own + r, tile.last);
  const int64_t row = row_of(tile, keys, KV_HEADS, token, tile.head / (HEADS / KV_HEADS));
  key[r] = scaled(load_columns<WIDTH>(k, row, tile), SCALE);
  value[r] = load_columns<WIDTH>(v, row, tile);
  last[r] = last_query_seeing<PACKED, WINDOW>(documents, keys, tile.batch, token);
  key_grad[r] = filled<8>(0.0f);
  value_grad[r] = filled<8>(0.0f);
}

const int last_query = last_query_seeing<PACKED, WINDOW>(documents, keys, tile.batch, tile.last);
for (int place = metal::max(tile.first, past); place <= last_query; ++place) {
  const int64_t row = row_of(tile, queries, HEADS, place - past, tile.head);
  const Floats<8> query = load_columns<WIDTH>(q, row, tile);
  const Floats<8> incoming = load_columns<WIDTH>(dout, row, tile);
  const float log_sum = log_sums[row];
  const float mean = means[row];
  EACH(r, ROWS) {
    const float score = team_sum<LANES>(inner_product(query, key[r]));
    const float dweight = team_sum<LANES>(inner_product(incoming, value[r]));
    const bool seen = place >= tile.own + r && place <= last[r];
    const float weight = seen ? metal::fast::exp(score - log_sum) : 0.0f;
    value_grad[r] = plus_scaled(value_grad[r], incoming, weight);
    key_grad[r] = plus_scaled(key_grad[r], query, weight * (dweight - mean));
  }
}

EACH(r, ROWS) {
  if (tile.own + r > tile.last || tile.column >= WIDTH) continue;
  const int64_t start = row_of(tile, keys, HEADS, tile.own + r, tile.head) * WIDTH + tile.column;
  store_floats(dk + start, scaled(key_grad[r], SCALE));
  store_floats(dv + start, value_grad[r]);
}
