// Turns a block of a strided operand into vectors, a square of LANES by LANES at a time.

// Of two vectors, the blocks of `step` lanes that are off the diagonal change places.
#define UPPER_(lane) ((lane) & step ? LANES + (lane) - step : (lane))
#define LOWER_(lane) ((lane) & step ? LANES + (lane) : (lane) + step)
#ifdef __clang__
#define PICK(format, Bits, a, b, from) GATHER_FROM(format, from(lane) < LANES ? a[from(lane)] : b[from(lane) - LANES])
#define GATHER_FROM(format, element) ({ format##_r picked_; EACH_LANE picked_[lane] = (element); picked_; })
#else
#define PICK(format, Bits, a, b, from) __builtin_shuffle(a, b, (Bits##v)LIST(from))
#endif
#define SWAP_BLOCKS(format, Bits, v, size)                           \
  _Pragma("GCC unroll 16") for (int k = 0; k < LANES; k++) {         \
    enum { step = size % LANES };                                    \
    if (!step || k & step) continue;                                 \
    const format##_r a = v[k], b = v[k + step];                      \
    v[k] = PICK(format, Bits, a, b, UPPER_);                         \
    v[k + step] = PICK(format, Bits, a, b, LOWER_);                  \
  }
#define SWAP_SQUARE(format, Bits, v)                                 \
  SWAP_BLOCKS(format, Bits, v, 1) SWAP_BLOCKS(format, Bits, v, 2)    \
  SWAP_BLOCKS(format, Bits, v, 4) SWAP_BLOCKS(format, Bits, v, 8)

// Element `column` of `block[row]` becomes `p[row + column * stride]`. `block` has whole squares,
// of the vectors of `format` that `read` gives.
// Unless `ahead` is 0, it prefetches that many columns on, each of which may be in another page.
#define TRANSPOSE(format, Bits, read, block, p, stride, height, width, ahead)                  \
  for (i64 column = 0; column < (width); column += LANES)                                      \
    for (i64 row = 0; row < (height); row += LANES) {                                          \
      const __auto_type corner = (p) + row + column * (stride);                                \
      if (ahead) EACH_LANE PREFETCH(corner + (lane + ahead) * (stride));                       \
      format##_r v[LANES];                                                                     \
      if (row + LANES <= (height) && column + LANES <= (width)) {                              \
        EACH_LANE v[lane] = read(corner + lane * (stride));                                    \
      } else {                                                                                 \
        EACH_LANE v[lane] = read##_if(                                                         \
            corner + lane * (stride), first_lanes(column + lane < (width) ? (height) - row : 0)); \
      }                                                                                        \
      SWAP_SQUARE(format, Bits, v)                                                             \
      EACH_LANE block[row + lane][column / LANES] = v[lane];                                   \
    }
