// Reads tiles from a cache that quantize_kv.metal wrote. It takes two moves, so that a tile can be
// on its way from memory while the last is in use.

template <int TILE, int STRIDE, int GROUP, int BITS>
struct PackedTile {
  enum { PER_ROW = STRIDE / 16, PIECES = TILE * PER_ROW, TURNS = (PIECES + GROUP - 1) / GROUP };
  Packed<BITS> at[TURNS];  // This thread's share.
};

// The first TILE of `tokens` in one head's rows: their keys if `side` is 0, or their values.
template <typename T, int WIDTH, int SHARING, int TILE, int STRIDE, int GROUP, int BITS,
          typename Pointer>
METAL_FUNC void load_packed(thread PackedTile<TILE, STRIDE, GROUP, BITS>& packed, Pointer head,
                            int row_words, int side, Span tokens, uint index) {
  typedef PackedTile<TILE, STRIDE, GROUP, BITS> Shape;
  EACH(turn, Shape::TURNS) {
    const uint number = index + turn * GROUP;
    const int token = metal::min(tokens.first + int(number / Shape::PER_ROW), tokens.last);
    const uint entry = side * WIDTH + metal::min(number % Shape::PER_ROW * 16, uint(WIDTH - 16));
    const Pointer row = head + token * row_words;
    const auto pair = as_numbers<T>(row + 2 * WIDTH * BITS / 32) + entry / SHARING * 2;
    packed.at[turn].words = load_words<BITS / 2>(row + entry * BITS / 32);
    packed.at[turn].scale = static_cast<float>(pair[0]);
    packed.at[turn].bias = static_cast<float>(pair[1]);
  }
}

template <int TILE, int STRIDE, int GROUP, int BITS, typename Tile>
METAL_FUNC void unpack_tile(Tile tile, const thread PackedTile<TILE, STRIDE, GROUP, BITS>& packed,
                            uint index) {
  typedef PackedTile<TILE, STRIDE, GROUP, BITS> Shape;
  EACH(turn, Shape::TURNS) {
    const uint number = index + turn * GROUP;
    if (Shape::PIECES % GROUP != 0 && number >= Shape::PIECES) continue;
    const Tile to = tile + number / Shape::PER_ROW * STRIDE + number % Shape::PER_ROW * 16;
    EACH(eight, 2) store_in_tile(to + 8 * eight, dequantized(packed.at[turn], eight));
  }
}
