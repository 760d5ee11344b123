// Words: the 32 bits of a lane, as one term of a factor or as several neighbouring ones.
// Vectors of words, and of their sums, are all held as f32v.

enum { floats, halves, pairs, quads };

#define ACCUMULATE(text, sum, a, b) ({ __asm__(text " %2, %1, %0" : "+" IN(sum) : IN(a), IN(b)); sum; })

// `sum`, and the products of the terms in each lane. Integers wrap.
INLINE f32v add_products(const int words, f32v sum, f32v a, f32v b) {
#ifdef __AVX512BF16__
  if (words == halves) return ACCUMULATE("vdpbf16ps", sum, a, b);
#endif
#ifdef __AVX512VNNI__
  if (words == quads) return ACCUMULATE("vpdpbusd", sum, a, b);
#endif
  if (words == floats) return MAD(f32, a, b, sum);
#if AVX_32
  return (f32v)((i32v)sum + ASM(i32v, "vpmaddwd %2, %1, %0", IN(a), IN(b)));
#else
  const i32v x = (i32v)a, y = (i32v)b;
  return (f32v)((i32v)sum + round_i16(x) * round_i16(y) + (x >> 16) * (y >> 16));
#endif
}

INLINE f32v add_sums(const int words, f32v a, f32v b) {
  return words == floats || words == halves ? a + b : (f32v)((i32v)a + (i32v)b);
}

// Signed bytes become unsigned ones, which are 128 greater. `take_offset` undoes that in the sums,
// given the `excess` that words of zeros add up to.
INLINE f32v offset(f32v words) { return (f32v)((u32v)words ^ 0x80808080); }
INLINE f32v add_excess(f32v excess, f32v b) { return add_products(quads, excess, offset(splat_f32(0)), b); }
INLINE f32v take_offset(f32v sums, f32v excess) { return (f32v)((i32v)sums - (i32v)excess); }

// `along_` gives the words of the first `count` elements at `p`, and then zeros.
#define BYTES_AT(p, count) (*(const struct { char all[count]; } *)(p))
#if AVX512 && LANES == 16
#define ALONG(words, format, terms, instruction)                                                 \
  INLINE f32v along_##words##_##format(const format##_t *p, i64 count) {                         \
    enum { most = terms * LANES, bytes = most * sizeof *p };                                     \
    if (count >= most) return ASM(f32v, instruction " %1, %0", "m"(BYTES_AT(p, bytes)));         \
    const u64 mask = (1ULL << greatest(count, 0)) - 1;                                           \
    return ASM(f32v, instruction " %1, %0%{%2%}%{z%}", "m"(BYTES_AT(p, bytes)), "Yk"(mask));     \
  }
ALONG(halves, bf16, 2, "vmovdqu16") ALONG(quads, u8, 4, "vmovdqu8") ALONG(quads, i8, 4, "vmovdqu8")
#ifdef __AVX512BF16__
// Attention's weights are rounded as they are read.
INLINE f32v along_halves_f32(const f32_t *p, i64 count) {
  const int is_whole = count >= 2 * LANES;
  const f32v low = is_whole ? load_f32(p) : load_f32_if(p, first_lanes(count));
  const f32v high = is_whole ? load_f32(p + LANES) : load_f32_if(p + LANES, first_lanes(count - LANES));
  return ASM(f32v, "vcvtne2ps2bf16 %1, %2, %0", IN(low), IN(high));
}
#endif
#else
#if AVX_32 && LANES == 8
#define WIDENED(instruction, p) ASM(f32v, instruction " %1, %0", "m"(BYTES_AT(p, 2 * LANES)))
#else
#define WIDENED(instruction, p) (f32v)BY_LANE(u32, (p[2 * lane] & 0xFFFF) | (u32)p[2 * lane + 1] << 16)
#endif
#define ALONG(words, format, terms, instruction)                          \
  INLINE f32v along_##words##_##format(const format##_t *p, i64 count) {  \
    if (count >= terms * LANES) return WIDENED(instruction, p);           \
    format##_t own[terms * LANES] = {0};                                  \
    for (i64 k = 0; k < count; k++) own[k] = p[k];                        \
    return WIDENED(instruction, own);                                     \
  }
#endif
ALONG(pairs, u8, 2, "vpmovzxbw") ALONG(pairs, i8, 2, "vpmovsxbw")

// `across_` gives one word for each of `count` lanes, whose first terms are `stride` apart. The
// terms of a word are `step` apart, and those from the number `depth` on are zeros.
#define ACROSS_WORDS(words, format, terms)                                                              \
  INLINE f32v across_##words##_##format(const format##_t *p, i64 stride, i64 count, i64 step, i64 depth) { \
    u32v word = {0};                                                                                    \
    _Pragma("GCC unroll 4") for (int k = 0; k < terms && k < depth; k++, p += step) {                   \
      const i32v term = stride != 1     ? GATHER(format, lane < count ? p[lane * stride] : 0)           \
                        : count < LANES ? read_##format##_if(p, first_lanes(count))                     \
                                        : read_##format(p);                                             \
      word |= (u32v)term << (32 - 32 / terms) >> (32 / terms * (terms - 1 - k));                        \
    }                                                                                                   \
    return (f32v)word;                                                                                  \
  }
ACROSS_WORDS(halves, bf16, 2) ACROSS_WORDS(pairs, u8, 2) ACROSS_WORDS(pairs, i8, 2)
ACROSS_WORDS(quads, u8, 4) ACROSS_WORDS(quads, i8, 4)

// The `depth` rows of `panel`, which are bfloat16 numbers held as floats, become rows of words.
INLINE void pair_rows(f32v *panel, const int vectors, i64 depth) {
  for (i64 k = 0; k < depth; k += 2)
    for (int v = 0; v < vectors; v++) {
      const u32v second = k + 1 < depth ? (u32v)panel[(k + 1) * vectors + v] : (u32v){0};
      panel[k / 2 * vectors + v] = (f32v)((u32v)panel[k * vectors + v] >> 16 | (second & 0xFFFF0000));
    }
}
