// `mx.quantize`'s affine form: steps of 4 or 8 bits, packed into words with the lowest bits first.
// An entry is its step times a scale plus a bias, which SHARING neighbours have in common.

// Sixteen neighbouring entries.
template <int BITS>
struct Packed {
  Words<BITS / 2> words;
  float scale;
  float bias;
};

// The steps of the first or second eight, each plus RAISE(BITS).
template <int BITS>
METAL_FUNC Floats<8> raised_steps(Packed<BITS> packed, int eight) {
  Floats<8> steps;
  EACH(i, 8) {
    const int bit = (8 * eight + i) * BITS;
    const uint word = packed.words.at[bit / 32];
    const uint bytes = BITS == 8 ? word : (word >> (bit % 8)) & 0x0f0f0f0fu;
    steps.at[i] = raised_byte<BITS>(bytes, bit % 32 / 8);
  }
  return steps;
}

// The bias that goes with raised steps.
template <int BITS>
METAL_FUNC float lowered_bias(Packed<BITS> packed) {
  return packed.bias - RAISE(BITS) * packed.scale;
}

template <int BITS>
METAL_FUNC Floats<8> dequantized(Packed<BITS> packed, int eight) {
  return plus_scaled(filled<8>(lowered_bias(packed)), raised_steps(packed, eight), packed.scale);
}
