// words.h for CUDA; see there for what each function does.

template <int N>
struct alignas(8) Words {
  uint at[N];
};

template <int N>
METAL_FUNC Words<N> load_words(const uint* from) {
  return *reinterpret_cast<const Words<N>*>(from);
}

// Converting an integer is slow, so the byte is moved into the mantissa of a power of two.
#define RAISE(BITS) (BITS == 4 ? 128.0f : 32768.0f)
template <int BITS>
METAL_FUNC float raised_byte(uint word, int byte) {
  const uint places = BITS == 4 ? 0x7044 | byte << 8 : 0x7404 | byte << 4;
  return __uint_as_float(__byte_perm(word, __float_as_uint(RAISE(BITS)), places));
}

template <typename T>
METAL_FUNC const T* as_numbers(const uint* words) {
  return reinterpret_cast<const T*>(words);
}

template <typename T>
METAL_FUNC T* as_numbers(uint* words) {
  return reinterpret_cast<T*>(words);
}
