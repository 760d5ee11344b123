// For factors that are read along their terms: tables, and the ways back to lanes along columns.

// `table[index % LANES]`
INLINE f32v pick(i32v index, f32v table) {
#if AVX_32 && LANES >= 8
  return ASM(f32v, "vpermps %2, %1, %0", IN(index), IN(table));
#else
  index &= LANES - 1;
  return BY_LANE(f32, table[index[lane]]);
#endif
}

// The lane `column` of `rows[row * pitch]` becomes the lane `row` of `square[column]`.
INLINE void turn(f32v *rows, const i64 pitch, const f32v *square) {
  f32v v[LANES];
  EACH_LANE v[lane] = square[lane];
  SWAP_SQUARE(f32, i32, v)
  EACH_LANE rows[lane * pitch] = v[lane];
}

#define ADD_BLOCKS(words, v, size)                                                           \
  _Pragma("GCC unroll 16") for (int k = 0; k < LANES; k += 2 * size) {                       \
    enum { step = size % LANES };                                                            \
    if (!step) continue;                                                                     \
    const f32v a = v[k], b = v[k + step];                                                    \
    v[k] = add_sums(words, PICK(f32, i32, a, b, UPPER_), PICK(f32, i32, a, b, LOWER_));      \
  }

// Each lane gets the sum of one vector of `square`.
INLINE f32v sum_each(const int words, const f32v *square) {
  f32v v[LANES];
  EACH_LANE v[lane] = square[lane];
  ADD_BLOCKS(words, v, 1) ADD_BLOCKS(words, v, 2) ADD_BLOCKS(words, v, 4) ADD_BLOCKS(words, v, 8)
  return v[0];
}
