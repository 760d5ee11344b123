// The 8-bit floats. Each is widened through the float16 that has the same bits of mantissa.

FORMAT(fp8e4nv, unsigned char) FORMAT(fp8e5, unsigned char)
typedef i32v fp8e4nv_r, fp8e5_r;
BYTES(fp8e4nv, "vpmovzxbd") BYTES(fp8e5, "vpmovzxbd")

// `x` has its sign in the bits 15 and 14, and the rest below them. The result is 256 times too
// small. Only a NaN carries into bit 14, which then completes an exponent of all ones.
#define E4M3_AS_F16(x) ((x) ^ (((x) + 0x80) & 0x4000))
INLINE f32v widen_fp8e4nv(i32v x) { return widen_f16(E4M3_AS_F16(x << 24 >> 17)) * 256; }
INLINE f32v widen_fp8e5(i32v x) { return widen_f16(x << 8); }

// The nearest, with ties to even. What is too large becomes `beyond`.
INLINE i32v nearest_fp8(f32v x, const int mantissa, const int bias, const int beyond) {
  const int dropped = 23 - mantissa;
  const i32v size = (i32v)abs_f32(x), ulp_alike = splat_i32((128 + dropped - bias) << 23);
  const i32v normal = (size - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  const i32v subnormal = (i32v)((f32v)size + (f32v)ulp_alike) - ulp_alike;
  const i32v byte = where_i32(size < (128 - bias) << 23, subnormal, min_i32(normal, splat_i32(beyond)));
  return byte | (x != x & 0x7F) | ((i32v)x >> 24 & 0x80);
}
INLINE i32v narrow_fp8e4nv(f32v x) { return nearest_fp8(x, 3, 7, 0x7F); }
INLINE i32v narrow_fp8e5(f32v x) { return nearest_fp8(x, 2, 15, 0x7C); }
INLINE f32v round_fp8e4nv(f32v x) { return widen_fp8e4nv(narrow_fp8e4nv(x)); }
INLINE f32v round_fp8e5(f32v x) { return widen_fp8e5(narrow_fp8e5(x)); }

#if AVX_32 && LANES >= 8
#define IN_HALVES(format, p) ASM(packed, "vpmovsxbw %1, %0", "m"(AT(format, p)))
INLINE f32v load_fp8e4nv(const fp8e4nv_t *p) {
  const packed x = IN_HALVES(fp8e4nv, p) << 7;
  return from_halves(E4M3_AS_F16(x)) * 256;
}
INLINE f32v load_fp8e5(const fp8e5_t *p) { return from_halves(IN_HALVES(fp8e5, p) << 8); }
STORE(fp8e4nv, f32) ACCESS_IF(fp8e4nv, f32) STORE(fp8e5, f32) ACCESS_IF(fp8e5, f32)
#else
ACCESS(fp8e4nv, f32) ACCESS(fp8e5, f32)
#endif
