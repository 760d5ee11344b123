// Math functions. Those without a vector form call the C library once per lane.

#define UNARY(name, function)                                                            \
  static f32v name##_f32(f32v x) { return BY_LANE(f32, __builtin_##function##f(x[lane])); } \
  static f64v name##_f64(f64v x) { return BY_LANE(f64, __builtin_##function(x[lane])); }
#define BINARY(name)                                                                          \
  static f32v name##_f32(f32v x, f32v y) { return BY_LANE(f32, __builtin_##name##f(x[lane], y[lane])); } \
  static f64v name##_f64(f64v x, f64v y) { return BY_LANE(f64, __builtin_##name(x[lane], y[lane])); }
#define SAME_NAME(name) UNARY(name, name)

SAME_NAME(exp) SAME_NAME(exp2) SAME_NAME(expm1) SAME_NAME(log) SAME_NAME(log2) SAME_NAME(log10)
SAME_NAME(log1p) SAME_NAME(sin) SAME_NAME(cos) SAME_NAME(tan) SAME_NAME(asin) SAME_NAME(acos)
SAME_NAME(atan) SAME_NAME(sinh) SAME_NAME(cosh) SAME_NAME(tanh) SAME_NAME(asinh) SAME_NAME(acosh)
SAME_NAME(atanh) SAME_NAME(erf) SAME_NAME(erfc) SAME_NAME(lgamma) SAME_NAME(sqrt) SAME_NAME(floor)
SAME_NAME(ceil) SAME_NAME(trunc) SAME_NAME(rint) UNARY(abs, fabs)
BINARY(atan2) BINARY(pow) BINARY(hypot) BINARY(fmod) BINARY(copysign)

INLINE f32v rsqrt_f32(f32v x) { return 1 / sqrt_f32(x); }
INLINE f64v rsqrt_f64(f64v x) { return 1 / sqrt_f64(x); }
INLINE f32v fma_f32(f32v a, f32v b, f32v c) { return BY_LANE(f32, __builtin_fmaf(a[lane], b[lane], c[lane])); }
INLINE f64v fma_f64(f64v a, f64v b, f64v c) { return BY_LANE(f64, __builtin_fma(a[lane], b[lane], c[lane])); }
