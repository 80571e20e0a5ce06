// y = x times the transpose of a quantized matrix, for the few rows of a decoding step. A team
// takes COLUMNS of the matrix's outputs for all ROWS, so each weight is read and unpacked once.
//
// If GATED, the outputs are gates and then as many values, and y = activation(gate) * value.

#include "gate.h"
#include "words.h"
#include "steps.h"

constexpr int PIECES = WIDTH / 16;
constexpr int TURNS = (PIECES + LANES - 1) / LANES;
constexpr int RESULTS = GATED ? COLUMNS / 2 : COLUMNS;  // For each row.
constexpr int SUMS = ROWS * COLUMNS;
threadgroup float scratch[GROUP / 32 * SUMS];
const int index = int(thread_position_in_grid.x);
const int lane = index % LANES;
const int first = index / LANES * RESULTS;
const int results = words_shape[0] / (COLUMNS / RESULTS);

// All the lane's weights are asked for before any is used, to keep the memory busy.
Packed<BITS> held[TURNS][COLUMNS];
EACH(turn, TURNS) EACH(c, COLUMNS) {
  const int64_t output = metal::min(first + c % RESULTS, results - 1) + c / RESULTS * results;
  const uint piece = metal::min(turn * LANES + lane, PIECES - 1);
  const int64_t group = output * (WIDTH / SHARING) + piece / (SHARING / 16);
  held[turn][c].words = load_words<BITS / 2>(words + (output * PIECES + piece) * (BITS / 2));
  held[turn][c].scale = static_cast<float>(scales[group]);
  held[turn][c].bias = static_cast<float>(biases[group]);
}

Floats<SUMS> sums = filled<SUMS>(0.0f);
EACH(turn, TURNS) {
  const int piece = turn * LANES + lane;
  if (PIECES % LANES != 0 && piece >= PIECES) continue;
  if (ROWS == 1) {  // Scaling a piece's sum costs less than scaling its weights.
    const Floats<8> front = load_floats<8>(x + 16 * piece);
    const Floats<8> back = load_floats<8>(x + 16 * piece + 8);
    float total = 0.0f;
    EACH(i, 8) total += front.at[i] + back.at[i];
    EACH(c, COLUMNS) {
      const Packed<BITS> own = held[turn][c];
      const float of_steps =
          inner_product(front, raised_steps(own, 0)) + inner_product(back, raised_steps(own, 1));
      sums.at[c] += of_steps * own.scale + total * lowered_bias(own);
    }
    continue;
  }
  EACH(eight, 2) {
    Floats<8> weights[COLUMNS];
    EACH(c, COLUMNS) weights[c] = dequantized(held[turn][c], eight);
    EACH(row, ROWS) {
      const Floats<8> inputs = load_floats<8>(x + row * WIDTH + 16 * piece + 8 * eight);
      EACH(c, COLUMNS) EACH(i, 8) sums.at[row * COLUMNS + c] += inputs.at[i] * weights[c].at[i];
    }
  }
}

EACH(i, SUMS) {
  const float sum = team_sum<32>(sums.at[i]);
  if (index % 32 == 0) scratch[index % GROUP / 32 * SUMS + i] = sum;
}
threadgroup_barrier(metal::mem_flags::mem_threadgroup);

// Each of the team's first lanes finishes one result.
const int row = lane / RESULTS;
const int result = first + lane % RESULTS;
if (row < ROWS && result < results) {
  const int own = (index - lane) % GROUP / 32 * SUMS + row * COLUMNS + lane % RESULTS;
  Floats<2> totals = filled<2>(0.0f);
  EACH(part, LANES / 32) EACH(i, COLUMNS / RESULTS) {
    totals.at[i] += scratch[own + part * SUMS + i * RESULTS];
  }
  if (GATED) totals.at[0] *= gate_sigmoid(totals.at[0], LINEAR, CUBIC) * totals.at[1];
  y[row * results + result] = static_cast<T>(totals.at[0]);
}
