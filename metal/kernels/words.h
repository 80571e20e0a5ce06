// Access to arrays of packed steps, for Metal. words.cuh is its twin.

template <int N>
struct Words {
  uint at[N];
};

// N is even, and so is the place that they start at.
template <int N, typename Pointer>
METAL_FUNC Words<N> load_words(Pointer from) {
  Words<N> words;
  EACH(i, N) words.at[i] = from[i];
  return words;
}

// One of a word's four bytes, which holds a step of BITS bits, plus RAISE(BITS).
#define RAISE(BITS) 0.0f
template <int BITS>
METAL_FUNC float raised_byte(uint word, int byte) {
  return float((word >> (8 * byte)) & 0xffu);
}

template <typename T>
METAL_FUNC const device T* as_numbers(const device uint* words) {
  return reinterpret_cast<const device T*>(words);
}

template <typename T>
METAL_FUNC device T* as_numbers(device uint* words) {
  return reinterpret_cast<device T*>(words);
}
