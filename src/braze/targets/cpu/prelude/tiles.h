// AMX: eight tiles of 16 rows of 16 words. Four hold totals, two rows of A, and two columns of B.
//
// The instructions are given as bytes, since assemblers older than 2021 do not know their names.

#if AVX512 && LANES == 16
enum { SIDE = 16, SIGNED_QUADS = quads + 1 };

// `prefix` is the third byte of the VEX encoding. Addresses are rax, with a stride in rcx.
#define TILE_BYTES ".byte 0xC4, 0xE2, %c[prefix], %c[code], %c[operands]"
#define TILE_FIELDS(p, c, o) [prefix] "i"(p), [code] "i"(c), [operands] "i"(o)
#define TILE_OP(prefix, code, operands) __asm__ volatile(TILE_BYTES :: TILE_FIELDS(prefix, code, operands))
#define TILE_MOVE(prefix, tile, p, pitch) \
  __asm__ volatile(TILE_BYTES ", 0x08" :: TILE_FIELDS(prefix, 0x4B, tile << 3 | 4), "a"(p), "c"((i64)(pitch)) : "memory")
#define TILE_DOT(prefix, code, sum, a, b) TILE_OP((15 - b) << 3 | prefix, code, 0xC0 | sum << 3 | a)

#define TILEZERO(tile) TILE_OP(0x7B, 0x49, 0xC0 | tile << 3)
#define TILELOADD(...) TILE_MOVE(0x7B, __VA_ARGS__)
#define TILELOADDT1(...) TILE_MOVE(0x79, __VA_ARGS__)  // for what should not stay in the first-level cache
#define TILESTORED(...) TILE_MOVE(0x7A, __VA_ARGS__)
#define TDPBF16PS(...) TILE_DOT(2, 0x5C, __VA_ARGS__)
#define TDPBUSD(...) TILE_DOT(1, 0x5E, __VA_ARGS__)
#define TDPBSSD(...) TILE_DOT(3, 0x5E, __VA_ARGS__)

// The library's kernels run on the same threads with shapes of their own, so none is kept.
INLINE void configure_tiles(void) {
  static const struct { unsigned char palette, unused[15]; unsigned short bytes[16]; unsigned char rows[16]; }
      shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile(TILE_BYTES :: TILE_FIELDS(0x78, 0x49, 0), "a"(&shapes), "m"(shapes));  // LDTILECFG
}
INLINE void release_tiles(void) { TILE_OP(0x78, 0x49, 0xC0); }  // TILERELEASE

// The words of `panel` that fill no whole tile, and then zeros.
INLINE void copy_last_words(f32v *last, const float *panel, const int width, const i64 depth) {
  const int count = depth % SIDE * width;
  for (int v = 0; v < SIDE * width && count; v++)
    last[v] = v < count ? load_f32(panel + (depth / SIDE * SIDE * width + v) * LANES) : splat_f32(0);
}

#define ADD_TILES(...)                               \
  do {                                               \
    if (words == halves) TDPBF16PS(__VA_ARGS__);     \
    else if (words == quads) TDPBUSD(__VA_ARGS__);   \
    else TDPBSSD(__VA_ARGS__);                       \
  } while (0)
#define EACH_TOTAL(apply)                                        \
  do {                                                           \
    apply(0, totals);                                            \
    if (is_wide) apply(1, totals + 1);                           \
    if (is_tall) apply(2, totals + SIDE * pitch);                \
    if (is_tall && is_wide) apply(3, totals + SIDE * pitch + 1); \
  } while (0)
#define ZERO_TOTAL(tile, p) TILEZERO(tile)
#define LOAD_TOTAL(tile, p) TILELOADD(tile, p, pitch * sizeof(f32v))
#define STORE_TOTAL(tile, p) TILESTORED(tile, p, pitch * sizeof(f32v))

// As `multiply`, for 16 or 32 rows and columns. The rows of `a` are `apart` bytes apart, and have zeros
// up to a whole tile of words. The panel stays in the first-level cache while they pass through.
INLINE void multiply_tiles(const int words, const int is_tall, const int is_wide, f32v *totals, const i64 pitch,
                           const int adds, const char *a, const i64 apart, const float *panel, const f32v *last,
                           const i64 width, const i64 depth, upcoming *next) {
  if (adds) EACH_TOTAL(LOAD_TOTAL);
  else EACH_TOTAL(ZERO_TOTAL);
  for (i64 k = 0; k < depth; k += SIDE, a += sizeof(f32v)) {
    const float *b = k + SIDE <= depth ? panel + k * width * LANES : (const float *)last;
    TILELOADDT1(4, a, apart);
    TILELOADD(6, b, width * sizeof(f32v));
    ADD_TILES(0, 4, 6);
    if (is_wide) {
      TILELOADD(7, b + LANES, width * sizeof(f32v));
      ADD_TILES(1, 4, 7);
    }
    fetch(next);
    if (is_tall) {
      TILELOADDT1(5, a + SIDE * apart, apart);
      ADD_TILES(2, 5, 6);
      if (is_wide) ADD_TILES(3, 5, 7);
    }
    fetch(next);
  }
  EACH_TOTAL(STORE_TOTAL);
}
#endif
