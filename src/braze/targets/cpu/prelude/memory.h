// Loads and stores of each format. The `_if` forms touch only the lanes of their mask.
//
// An element narrower than 32 bits has a 32-bit lane of its own in a raw vector, `format_r`.
// `read_` and `write_` move raw vectors; `widen_` and `narrow_` convert between them and values.
// `read_format_first` reads a constant number of elements, at most half a vector's.

#define PREFETCH(address) __builtin_prefetch(address, 0, 2)  // as far as the second level
#define PREFETCH_SOON(address) __builtin_prefetch(address, 0, 3)
#define SPLAT(format, element) ({ const format##_t x = (element); (format##_r)LIST(SAME_); })
#define GATHER(format, element) \
  ({ format##_t made_[LANES]; EACH_LANE made_[lane] = (element); (format##_r)LIST(MADE_); })

// Lanes of `a` and `b`, which are numbered on from those of `a`. `Bits` is as wide as a lane.
#ifdef __clang__
#define SHUFFLE(Bits, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Bits, a, b, ...) __builtin_shuffle(a, b, (Bits##v){__VA_ARGS__})
#endif

#define UNCHANGED(format, T)                              \
  typedef T##v format##_r;                                \
  INLINE T##v widen_##format(T##v x) { return x; }        \
  INLINE T##v narrow_##format(T##v x) { return x; }
UNCHANGED(u8, i32) UNCHANGED(i8, i32) UNCHANGED(i16, i32) UNCHANGED(i32, i32) UNCHANGED(i64, i64)
UNCHANGED(f32, f32) UNCHANGED(f64, f64)
typedef i32v bool_r, bf16_r, f16_r;

INLINE boolv widen_bool(i32v x) { return x != 0; }
INLINE i32v narrow_bool(boolv x) { return x & 1; }

INLINE i32v round_u8(i32v x) { return x & 255; }
INLINE i32v round_i8(i32v x) { return x << 24 >> 24; }
INLINE i32v round_i16(i32v x) { return x << 16 >> 16; }

// The upper half is the nearest bfloat16, with ties to even. A NaN becomes all ones.
INLINE u32v nearest_bf16(f32v x) { return ((u32v)x + 0x7FFF + ((u32v)x >> 16 & 1)) | (u32v)(x != x); }
INLINE f32v round_bf16(f32v x) { return (f32v)(nearest_bf16(x) & 0xFFFF0000); }
INLINE f32v widen_bf16(i32v x) { return (f32v)(x << 16); }
INLINE i32v narrow_bf16(f32v x) { return (i32v)(nearest_bf16(x) >> 16); }

#if AVX_32
// The smallest register that holds 16 bits for each lane.
typedef short packed __attribute__((vector_size(LANES == 16 ? 32 : 16)));

INLINE packed pack(i32v x) {
#if AVX512
  return ASM(packed, "vpmovdw %1, %0", IN(x));
#elif LANES == 8
  x &= 0xFFFF;
  return ASM(packed, "vpackusdw %2, %x1, %0", IN(x), IN(ASM(packed, "vextracti128 $1, %1, %0", IN(x))));
#else
  return ASM(packed, "vpackusdw %1, %1, %0", IN(x & 0xFFFF));
#endif
}
INLINE f32v from_halves(packed x) { return ASM(f32v, "vcvtph2ps %1, %0", IN(x)); }
INLINE packed to_halves(f32v x) { return ASM(packed, "vcvtps2ph $0, %1, %0", IN(x)); }

INLINE f32v widen_f16(i32v x) { return from_halves(pack(x)); }
INLINE i32v narrow_f16(f32v x) { return ASM(i32v, "vpmovzxwd %1, %0", IN(to_halves(x))); }
INLINE f32v round_f16(f32v x) { return from_halves(to_halves(x)); }
#else
INLINE f32v widen_f16(i32v x) {
  const i32v size = (x & 0x7FFF) << 13;
  const f32v finite = (f32v)size * 0x1p112f;  // rebiases the exponent, subnormals included
  return (f32v)((i32v)finite | (size >= 0x0F800000 & 0x7F800000) | (x & 0x8000) << 16);
}
INLINE i32v narrow_f16(f32v x) {
  const i32v size = (i32v)abs_f32(x);
  const i32v normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
  const i32v subnormal = (i32v)((f32v)size + 0.5f) - 0x3F000000;  // 0.5 has the same last place
  const i32v half = where_i32(size < 0x38800000, subnormal, min_i32(normal, splat_i32(0x7C00)));
  return half | (x != x & 0x200) | ((i32v)x >> 16 & 0x8000);
}
INLINE f32v round_f16(f32v x) { return widen_f16(narrow_f16(x)); }
#endif

#define AT(format, p) (*(format##_m *)(p))
#define WHOLE(format, read, write)                                         \
  INLINE format##_r read_##format(const format##_t *p) { return read; }    \
  INLINE void write_##format(format##_t *p, format##_r x) { write; }
#define PLAIN(format) WHOLE(format, AT(format, p), AT(format, p) = x)
#define CONVERTING(format) \
  WHOLE(format, AS(i32, AT(format, p)), AT(format, p) = __builtin_convertvector(x, format##_m))
#define EXTENDING(format, extend, write) WHOLE(format, ASM(i32v, extend " %1, %0", "m"(AT(format, p))), write)

#define LANE_BY_LANE(format)                                                            \
  static format##_r read_##format##_if(const format##_t *p, boolv m) {                  \
    if (!any(~m)) return read_##format(p);                                              \
    format##_r x = {0};                                                                 \
    for (int lane = 0; lane < LANES; lane++) if (m[lane]) x[lane] = p[lane];            \
    return x;                                                                           \
  }                                                                                     \
  static void write_##format##_if(format##_t *p, format##_r x, boolv m) {               \
    if (!any(~m)) return write_##format(p, x);                                          \
    for (int lane = 0; lane < LANES; lane++) if (m[lane]) p[lane] = x[lane];            \
  }

#define FIRST(format, read) \
  INLINE format##_r read_##format##_first(const format##_t *p, const int count) { return read; }
#define FIRST_MASKED(format) FIRST(format, read_##format##_if(p, first_lanes(count)))
#define FIRST_GATHERED(format) FIRST(format, GATHER(format, lane < count ? p[lane] : 0))

#if AVX512
#define MASKED(format, read, write)                                                       \
  INLINE format##_r read_##format##_if(const format##_t *p, boolv m) {                          \
    return ASM(format##_r, read " %1, %0%{%2%}%{z%}", "m"(AT(format, p)), "Yk"(lane_bits(m)));  \
  }                                                                                             \
  INLINE void write_##format##_if(format##_t *p, format##_r x, boolv m) {                       \
    __asm__(write " %1, %0%{%2%}" : "+m"(AT(format, p)) : IN(x), "Yk"(lane_bits(m)));           \
  }                                                                                             \
  FIRST_MASKED(format)
#define NARROW(format, extend, size)                                                            \
  EXTENDING(format, extend, __asm__("vpmovd" size " %1, %0" : "=m"(AT(format, p)) : IN(x)))     \
  MASKED(format, extend, "vpmovd" size)
#define BYTES(format, extend) NARROW(format, extend, "b")
#define WORDS(format, extend) NARROW(format, extend, "w")
#define WIDE(format, Bits, suffix) PLAIN(format) MASKED(format, "vmovu" suffix, "vmovu" suffix)
#elif AVX_32
#define WRITE_START(p, vector) ({ const packed all_ = vector; __builtin_memcpy(p, &all_, LANES * sizeof *p); })
typedef u64 two_words __attribute__((vector_size(16)));
#define READ_START(p, count) ({ u64 word_ = 0; __builtin_memcpy(&word_, p, count * sizeof *p); (two_words){word_}; })
#define NARROW(format, extend, write)                     \
  EXTENDING(format, extend, write) LANE_BY_LANE(format)   \
  FIRST(format, ASM(i32v, extend " %1, %0", IN(READ_START(p, count))))
#define BYTES(format, extend) \
  NARROW(format, extend, WRITE_START(p, ASM(packed, "vpackuswb %1, %1, %0", IN(pack(x & 255)))))
#define WORDS(format, extend) NARROW(format, extend, WRITE_START(p, pack(x)))
#define WIDE(format, Bits, suffix)                                                               \
  PLAIN(format)                                                                                  \
  INLINE format##_r read_##format##_if(const format##_t *p, boolv m) {                           \
    return ASM(format##_r, "vmaskmov" suffix " %1, %2, %0", "m"(AT(format, p)), IN(AS(Bits, m))); \
  }                                                                                              \
  INLINE void write_##format##_if(format##_t *p, format##_r x, boolv m) {                        \
    __asm__("vmaskmov" suffix " %1, %2, %0" : "+m"(AT(format, p)) : IN(x), IN(AS(Bits, m)));     \
  }                                                                                              \
  FIRST_MASKED(format)
#else
#define BYTES(format, extend) CONVERTING(format) LANE_BY_LANE(format) FIRST_GATHERED(format)
#define WORDS BYTES
#define WIDE(format, Bits, suffix) PLAIN(format) LANE_BY_LANE(format) FIRST_GATHERED(format)
#endif

BYTES(bool, "vpmovzxbd") BYTES(u8, "vpmovzxbd") BYTES(i8, "vpmovsxbd")
WORDS(i16, "vpmovsxwd") WORDS(bf16, "vpmovzxwd") WORDS(f16, "vpmovzxwd")
WIDE(i32, i32, "ps") WIDE(f32, i32, "ps")
#if AVX_64
WIDE(i64, i64, "pd") WIDE(f64, i64, "pd")
#else
PLAIN(i64) LANE_BY_LANE(i64) FIRST_GATHERED(i64) PLAIN(f64) LANE_BY_LANE(f64) FIRST_GATHERED(f64)
#endif

#define ACCESS(format, T)                                                                        \
  INLINE T##v load_##format(const format##_t *p) { return widen_##format(read_##format(p)); }    \
  STORE(format, T) ACCESS_IF(format, T)
#define STORE(format, T) \
  INLINE void store_##format(format##_t *p, T##v x) { write_##format(p, narrow_##format(x)); }
#define ACCESS_IF(format, T)                                                                     \
  INLINE T##v load_##format##_if(const format##_t *p, boolv m) {                                 \
    return widen_##format(read_##format##_if(p, m));                                             \
  }                                                                                              \
  INLINE void store_##format##_if(format##_t *p, T##v x, boolv m) {                              \
    write_##format##_if(p, narrow_##format(x), m);                                               \
  }
ACCESS(bool, bool) ACCESS(u8, i32) ACCESS(i8, i32) ACCESS(i16, i32) ACCESS(bf16, f32)
ACCESS(i32, i32) ACCESS(i64, i64) ACCESS(f32, f32) ACCESS(f64, f64)

#if AVX_32
INLINE f32v load_f16(const f16_t *p) { return ASM(f32v, "vcvtph2ps %1, %0", "m"(AT(f16, p))); }
INLINE void store_f16(f16_t *p, f32v x) { __asm__("vcvtps2ph $0, %1, %0" : "=m"(AT(f16, p)) : IN(x)); }
ACCESS_IF(f16, f32)
#else
ACCESS(f16, f32)
#endif

// Declares `heap`: that many bytes, aligned for any vector, which last until the kernel returns.
INLINE void release(char **block) { __builtin_free(*block); }
#define HEAP(bytes)                                                                         \
  __attribute__((cleanup(release))) char *heap_block = __builtin_malloc((bytes) + 128);     \
  if (!heap_block) return -1;                                                               \
  char *const heap = heap_block + (-(u64)heap_block & 127)
