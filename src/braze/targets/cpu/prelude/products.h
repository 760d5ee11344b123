// The inner loop of a matrix product, and the copies that feed it and widen 16-bit floats.
//
// A panel is a few vectors of B's columns, for one step of terms after another. A is read one
// element at a time, so in float32 it can stay where it is.

#define UNROLLED _Pragma("GCC unroll 8") for
#define EACH_LINE(rows, width, p) \
  UNROLLED (int r = 0; r < rows; r++) UNROLLED (int column = 0; column < width; column += 4 * LINE / sizeof *p)
#define EACH_SUM UNROLLED (int r = 0; r < rows; r++) UNROLLED (int v = 0; v < vectors; v++)
enum { MOST_ROWS = 6, MOST_VECTORS = 4, LINE = 16, TERMS_PER_FETCH = 8 };

// The memory that the next panel comes from: `lines` in all, in runs that are `pitch` bytes apart.
// Each fetch takes `rate` of them, which spreads them over the time that this panel takes.
typedef struct { const char *start; i64 pitch; u32 per_run, lines, rate, done; } upcoming;

INLINE upcoming upcoming_of(const void *start, i64 pitch, u32 runs, u32 bytes, u32 terms) {
  const u32 per_run = (bytes + 4 * LINE - 1) / (4 * LINE), lines = runs * per_run;
  return (upcoming){start, pitch, per_run, lines, (lines - 1) / greatest(terms / TERMS_PER_FETCH, 1) + 1};
}

INLINE void fetch(upcoming *next) {
  for (u32 end = least(next->done + next->rate, next->lines); next->done < end; next->done++)
    PREFETCH(next->start + next->done / next->per_run * next->pitch + next->done % next->per_run * 4 * LINE);
}

// The word `k` of a row is `a[row][places[k]]` or, with no `places`, `a[row][k * step]`.
// The rows of `totals` are `pitch` vectors apart, and those of `panel` are `width` apart.
// If A has an offset, its `excess` is taken from each row.
INLINE void multiply(const int words, const int rows, const int vectors, f32v *totals, const i64 pitch,
                     const int adds, const f32v *excess, const float *const *a, const i64 *places,
                     const i64 step, const float *panel, const i64 width, const i64 depth, upcoming *next) {
  f32v sums[MOST_ROWS][MOST_VECTORS], b[MOST_VECTORS];
  EACH_SUM sums[r][v] = excess ? take_offset(splat_f32(0), excess[v]) : splat_f32(0);
  for (i64 k = 0; k < depth;) {
    fetch(next);
    for (const i64 end = least(k + TERMS_PER_FETCH, depth); k < end; k++) {
      const i64 place = places ? places[k] : k * step;
      UNROLLED (int v = 0; v < vectors; v++) b[v] = load_f32(panel + (k * width + v) * LANES);
      UNROLLED (int r = 0; r < rows; r++) {
        const f32v x = splat_f32(a[r][place]);
        UNROLLED (int v = 0; v < vectors; v++) sums[r][v] = add_products(words, sums[r][v], x, b[v]);
      }
    }
  }
  if (adds) EACH_SUM sums[r][v] = add_sums(words, sums[r][v], totals[r * pitch + v]);
  EACH_SUM totals[r * pitch + v] = sums[r][v];
}

INLINE void find_excess(f32v *excess, const float *panel, const int vectors, const i64 depth) {
  UNROLLED (int v = 0; v < vectors; v++) excess[v] = splat_f32(0);
  for (i64 k = 0; k < depth; k++)
    UNROLLED (int v = 0; v < vectors; v++) excess[v] = add_excess(excess[v], load_f32(panel + (k * vectors + v) * LANES));
}

// Row `k` of `panel` becomes `count` elements from `p + k * stride`, and then zeros.
#define COPY_RUNS(format)                                                                         \
  INLINE void copy_runs_##format(f32v *panel, const int vectors, const format##_t *p, i64 stride, \
                                 i64 depth, i64 count) {                                          \
    if (count >= vectors * LANES) {                                                               \
      for (i64 k = 0; k < depth; k++, p += stride)                                                \
        UNROLLED (int v = 0; v < vectors; v++) *panel++ = load_##format(p + v * LANES);           \
      return;                                                                                     \
    }                                                                                             \
    for (i64 k = 0; k < depth; k++, p += stride)                                                  \
      for (int v = 0; v < vectors; v++)                                                           \
        *panel++ = load_##format##_if(p + v * LANES, first_lanes(count - v * LANES));             \
  }
COPY_RUNS(f32) COPY_RUNS(bf16) COPY_RUNS(f16) COPY_RUNS(fp8e4nv) COPY_RUNS(fp8e5)
