// Loads and stores of each format. `widen_` and `narrow_` convert between memory and vectors.

#define SPLAT(format, element) ({ const format##_t x = (element); (format##_m)LIST(SAME_); })
#define GATHER(format, element) ({ format##_m made_ = {0}; EACH_LANE made_[lane] = (element); made_; })

#define CONVERTED(format, T)                                                             \
  INLINE T##v widen_##format(format##_m x) { return AS(T, x); }                          \
  INLINE format##_m narrow_##format(T##v x) { return __builtin_convertvector(x, format##_m); }
CONVERTED(u8, i32) CONVERTED(i8, i32) CONVERTED(i16, i32) CONVERTED(i32, i32) CONVERTED(i64, i64)
CONVERTED(f32, f32) CONVERTED(f64, f64)

INLINE boolv widen_bool(bool_m x) { return AS(i32, x) != 0; }
INLINE bool_m narrow_bool(boolv x) { return __builtin_convertvector(x & 1, bool_m); }

INLINE i32v round_u8(i32v x) { return x & 255; }
INLINE i32v round_i8(i32v x) { return x << 24 >> 24; }
INLINE i32v round_i16(i32v x) { return x << 16 >> 16; }

INLINE f32v round_bf16(f32v x) {
  const u32v bits = (u32v)x, nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  return where_f32(x == x, (f32v)nearest_even, splat_f32(NAN));
}
INLINE f32v widen_bf16(bf16_m x) { return (f32v)(AS(u32, x) << 16); }
INLINE bf16_m narrow_bf16(f32v x) { return __builtin_convertvector((u32v)round_bf16(x) >> 16, bf16_m); }

INLINE f32v widen_f16(f16_m x) {
  const u32v bits = AS(u32, x), size = (bits & 0x7FFF) << 13;
  const f32v finite = (f32v)size * 0x1p112f;  // rebiases the exponent, subnormals included
  return (f32v)((u32v)where_f32(size >= 0x0F800000, (f32v)(size | 0x7F800000), finite) | (bits & 0x8000) << 16);
}
INLINE f16_m narrow_f16(f32v x) {
  const u32v bits = (u32v)x, size = bits & 0x7FFFFFFF;
  const i32v normal = (i32v)((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13);
  const i32v subnormal = (i32v)((f32v)size + 0.5f) - 0x3F000000;  // 0.5 has the same last place
  i32v half = where_i32(size < 0x38800000, subnormal, min_i32(normal, splat_i32(0x7C00)));
  half = where_i32(size > 0x7F800000, splat_i32(0x7E00), half);
  return __builtin_convertvector((u32v)half | (bits >> 16 & 0x8000), f16_m);
}
INLINE f32v round_f16(f32v x) { return widen_f16(narrow_f16(x)); }

// The `_if` forms touch only the lanes of their mask.
#define ACCESS(format, T)                                                                        \
  INLINE T##v load_##format(const format##_t *p) { return widen_##format(*(const format##_m *)p); } \
  INLINE void store_##format(format##_t *p, T##v x) { *(format##_m *)p = narrow_##format(x); }
#define MASKED(format, T)                                                                        \
  static T##v load_##format##_if(const format##_t *p, boolv m) {                                 \
    if (!any(~m)) return load_##format(p);                                                       \
    format##_m x = {0};                                                                          \
    for (int lane = 0; lane < LANES; lane++) if (m[lane]) x[lane] = p[lane];                     \
    return widen_##format(x);                                                                    \
  }                                                                                              \
  static void store_##format##_if(format##_t *p, T##v x, boolv m) {                              \
    const format##_m narrowed = narrow_##format(x);                                              \
    for (int lane = 0; lane < LANES; lane++) if (m[lane]) p[lane] = narrowed[lane];              \
  }
#define BOTH(format, T) ACCESS(format, T) MASKED(format, T)
BOTH(bool, bool) BOTH(u8, i32) BOTH(i8, i32) BOTH(i16, i32) BOTH(f16, f32) BOTH(bf16, f32)
BOTH(i32, i32) BOTH(i64, i64) BOTH(f32, f32) BOTH(f64, f64)
