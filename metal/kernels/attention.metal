// Attention with an online softmax: no score is stored, and hidden tiles of keys are never read.
// q is (B, queries, HEADS, WIDTH). The heads that share a key head are interleaved as one run of
// rows, so they share each tile too.
//
// Without `lengths`, k and v are (B, keys, KV_HEADS, WIDTH) and the queries are the last tokens.
// With it they are a cache (B, KV_HEADS, capacity, WIDTH), and a row's queries follow its length.
// Without v, k is a cache of rows that quantize_kv.metal wrote.
//
// A grid several times as large splits the keys into parts, for attention_merge.metal to join.
// out is (parts, B, queries, HEADS, WIDTH), and log_sums (parts, B, HEADS, queries).

#include "dropout.h"
#include "mask.h"
#include "matrix.h"
#include "tile.h"
#include "words.h"
#include "steps.h"
#include "quantized.h"

constexpr int SHARE = HEADS / KV_HEADS;  // Query heads for each key head.
constexpr int ROWS = GROUP / 32 / SLICES * 8 * M;
constexpr int STRIDE = SLICE * SLICES + 8;
threadgroup T key_tile[TILE * STRIDE];
threadgroup T value_tile[TILE * STRIDE];
threadgroup float scratch[SLICES > 1 ? GROUP * M * TILE / 4 : 1];

const Worker me = worker_at<M, SLICE, SLICES, GROUP>(thread_position_in_grid.x);
const int batches = q_shape[0];
const int queries = q_shape[1];
const int blocks = (queries * SHARE + ROWS - 1) / ROWS;
const int parts = int(threads_per_grid.x / GROUP) / (blocks * KV_HEADS * batches);
const int first_row = (blocks - 1 - me.group % blocks) * ROWS;  // The longest walks start first.
const int last_row = metal::min(first_row + ROWS, queries * SHARE) - 1;
const int kv_head = me.group / blocks % KV_HEADS;
const int batch = me.group / blocks / KV_HEADS % batches;
const int part = me.group / blocks / KV_HEADS / batches;

#ifdef HAS_LENGTHS
const int keys = k_shape[2];
const int past = lengths[batch];
const Rows key_rows = {(int64_t(batch) * KV_HEADS + kv_head) * keys * k_shape[3], WIDTH};
#else
const int keys = k_shape[1];
const int past = keys - queries;
const Rows key_rows = rows_by_token<KV_HEADS, WIDTH>(batch, keys, kv_head);
#endif
const auto mask = mask_of_row<PACKED, BRANCHED, WINDOW>(ends, depths, batch, keys);
const Span span = {past + first_row / SHARE, metal::min(past + last_row / SHARE, keys - 1)};
const Extremes extremes = extremes_of(mask, span, me.lane);

#define NEXT_TILE(from) next_key_seen(mask, from, span.first, extremes.depths.first, me.lane)
int first_key = NEXT_TILE(0) + part * TILE;

#ifdef HAS_V
#define FETCH(tile, source, first) \
  start_tile<TILE, STRIDE, WIDTH, GROUP>(&tile[0], source, key_rows, {first, span.last}, me.index)
#else
// A walk over a cache skips no tile once it has begun, so the next one is known.
PackedTile<TILE, STRIDE, GROUP, BITS> packed_k, packed_v;
constexpr int side_k = 0, side_v = 1;
#define LOAD(source, first)                                                        \
  load_packed<T, WIDTH, SHARING>(packed_##source, k + key_rows.start, ROW_WORDS, \
                                 side_##source, {first, span.last}, me.index)
#define FETCH(tile, source, first) \
  (unpack_tile(&tile[0], packed_##source, me.index), LOAD(source, first + parts * TILE))
LOAD(k, first_key);
LOAD(v, first_key);
#endif

if (first_key <= span.last) FETCH(key_tile, k, first_key);

Factor<T, M, SLICE / 8> query;
Block<M, SLICE / 8> mixed;
Tokens<M> own;
float best[M];
float sum[M];  // The lane's share of it.
uint dropout_key[M];
clear(mixed);
EACH(m, M) {
  const int row = metal::min(first_row + me.row + 8 * m, last_row);
  const int head = kv_head * SHARE + row % SHARE;
  const Rows query_rows = rows_by_token<HEADS, WIDTH>(batch, queries, head);
  load_row<WIDTH>(query, m, q + start_of(query_rows, row / SHARE), me);
  own.at[m] = token_at(mask, past + row / SHARE, span.last);
  best[m] = 0.5f * LOWEST_SCORE;  // Above hidden scores, which so weigh nothing even by themselves.
  sum[m] = 0.0f;
  dropout_key[m] = 0u;
#ifdef HAS_SINKS
  if (part == 0) {
    best[m] = metal::max(best[m], static_cast<float>(sinks[head]) * LOG2_E);
    sum[m] = 0.25f;  // The sink's weight of 1, over the row's four lanes.
  }
#endif
#ifdef HAS_SEED
  dropout_key[m] = dropout_row_key(seed, (batch * HEADS + head) * queries + row / SHARE);
#endif
}

// Values are fetched while keys are multiplied, and the next keys while values are.
while (first_key <= span.last) {
  await_copies();
  FETCH(value_tile, v, first_key);
  Block<M, TILE / 8> scores;
  clear(scores);
  add_product_transposed<STRIDE>(scores, query, &key_tile[me.column], me.lane);
  offer_slice<SLICES, GROUP>(scores, &scratch[0], me.index);
  const int next_key = NEXT_TILE(first_key + parts * TILE);

  await_copies();
  if (next_key <= span.last) FETCH(key_tile, k, next_key);
  sum_slices<SLICES, GROUP>(scores, &scratch[0], me.index);
  scale_and_mask(scores, SCALE, mask, own, span, extremes, first_key, me);
  Factor<T, M, TILE / 8> weights;
  EACH(m, M) {
    float higher = best[m];
    EACH(n, TILE / 8) EACH(i, 2) higher = metal::max(higher, scores.at[m][n].at[i]);
    higher = row_max(higher);
    const float fade = metal::fast::exp2(best[m] - higher);
    best[m] = higher;
    sum[m] *= fade;
    EACH(n, SLICE / 8) mixed.at[m][n] = scaled(mixed.at[m][n], fade);
    EACH(n, TILE / 8) {
      Floats<2> powers;
      EACH(i, 2) powers.at[i] = metal::fast::exp2(scores.at[m][n].at[i] - higher);
      sum[m] += powers.at[0] + powers.at[1];
      const int key = first_key + 8 * n + me.pair;
      set_fragment(weights, m, n, after_dropout(powers, dropout_key[m], key, THRESHOLD));
    }
  }
  add_product<STRIDE>(mixed, weights, &value_tile[me.column], me.lane);
  first_key = next_key;
}

EACH(m, M) {
  const float total = metal::max(row_sum(sum[m]), 1.0e-30f);  // A part may have seen no key.
  const int row = first_row + me.row + 8 * m;
  const int head = kv_head * SHARE + row % SHARE;
  const int sheet = part * batches + batch;
  if (row <= last_row) {
    const Rows out_rows = rows_by_token<HEADS, WIDTH>(sheet, queries, head);
    store_row<WIDTH>(out + start_of(out_rows, row / SHARE), mixed, m, 1.0f / total, me);
    if (me.column + me.pair == 0) {
      log_sums[(sheet * HEADS + head) * queries + row / SHARE] = best[m] + metal::log2(total);
    }
  }
}
