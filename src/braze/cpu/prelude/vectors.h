// Vector types and the operations on them that C lacks, for GCC and Clang. No header is included.
// Kernels compute in five types, each LANES wide: f32v, f64v, i32v, i64v and boolv (0 or -1).

#define INLINE static inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;

// `name_t` is an element in memory, and `name_m` is LANES of them at any alignment.
#define FORMAT(name, element)                                                              \
  typedef element name##_t;                                                                \
  typedef element name##_m __attribute__((vector_size(LANES * sizeof(element)), aligned(1), may_alias));
FORMAT(bool, unsigned char) FORMAT(u8, unsigned char) FORMAT(i8, signed char) FORMAT(i16, short)
FORMAT(f16, unsigned short) FORMAT(bf16, unsigned short)
FORMAT(i32, int) FORMAT(i64, long long) FORMAT(f32, float) FORMAT(f64, double)

#define VECTOR(name, element) typedef element name##v __attribute__((vector_size(LANES * sizeof(element))));
VECTOR(bool, int) VECTOR(i32, int) VECTOR(i64, i64) VECTOR(u32, u32) VECTOR(u64, u64)
VECTOR(f32, float) VECTOR(f64, double)

#define AS(type, vector) __builtin_convertvector(vector, type##v)
#define EACH_LANE _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++)
#define BY_LANE(type, element) ({ type##v made_ = {0}; EACH_LANE made_[lane] = (element); made_; })

#if LANES == 4
#define LIST(f) {f(0), f(1), f(2), f(3)}
#elif LANES == 8
#define LIST(f) {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}
#else
#define LIST(f) {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
                 f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)}
#endif
#define SAME_(lane) x
#define OWN_(lane) lane

// Whether a vector of this type is one x86 register.
#if defined(__AVX512F__)
#define REGISTER_BYTES 64
#elif defined(__AVX2__)
#define REGISTER_BYTES 32
#else
#define REGISTER_BYTES 0
#endif

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 greatest(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 floor_div(i64 a, i64 b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
INLINE i64 floor_mod(i64 a, i64 b) { return b ? a - floor_div(a, b) * b : 0; }

INLINE boolv splat_bool(int holds) { const int x = -!!holds; return (boolv)LIST(SAME_); }
INLINE boolv where_bool(boolv m, boolv a, boolv b) { return (m & a) | (~m & b); }

#define NUMERIC(T, Bits)                                                                     \
  INLINE T##v splat_##T(T##_t x) { return (T##v)LIST(SAME_); }                               \
  INLINE T##v iota_##T(void) { return (T##v)LIST(OWN_); }                                    \
  INLINE T##v choose_##T(Bits##v m, T##v a, T##v b) {                                        \
    return (T##v)((m & (Bits##v)a) | (~m & (Bits##v)b));                                     \
  }                                                                                          \
  INLINE T##v where_##T(boolv m, T##v a, T##v b) { return choose_##T(AS(Bits, m), a, b); }   \
  INLINE T##v max_##T(T##v a, T##v b) { return choose_##T((Bits##v)((a > b) | (a != a)), a, b); } \
  INLINE T##v min_##T(T##v a, T##v b) { return choose_##T((Bits##v)((a < b) | (a != a)), a, b); } \
  INLINE T##v add_##T(T##v a, T##v b) { return a + b; }                                      \
  INLINE T##v mul_##T(T##v a, T##v b) { return a * b; }                                      \
  ACROSS(T, Bits, sum, add) ACROSS(T, Bits, product, mul) ACROSS(T, Bits, max, max) ACROSS(T, Bits, min, min)

#ifdef __clang__
#define EXCHANGED(T, Bits, x, step) BY_LANE(T, x[lane ^ (step)])
#else
#define EXCHANGED(T, Bits, x, step) __builtin_shuffle(x, (Bits##v)LIST(OWN_) ^ (step))
#endif

// Combines all lanes, and leaves the result in each.
#define ACROSS(T, Bits, monoid, op)                                    \
  INLINE T##v across_##monoid##_##T(T##v x) {                          \
    if (LANES > 8) x = op##_##T(x, EXCHANGED(T, Bits, x, 8 % LANES));  \
    if (LANES > 4) x = op##_##T(x, EXCHANGED(T, Bits, x, 4 % LANES));  \
    x = op##_##T(x, EXCHANGED(T, Bits, x, 2));                         \
    return op##_##T(x, EXCHANGED(T, Bits, x, 1));                      \
  }

NUMERIC(i32, i32) NUMERIC(i64, i64) NUMERIC(f32, i32) NUMERIC(f64, i64)

INLINE i32v abs_i32(i32v x) { return max_i32(x, -x); }
INLINE i64v abs_i64(i64v x) { return max_i64(x, -x); }

// A coordinate in every lane, limited so that adding a lane's offset cannot overflow.
INLINE i32v saturate(i64 x) { return splat_i32(greatest(least(x, 1 << 30), -(1 << 30))); }
INLINE boolv first_lanes(i64 count) { return iota_i32() < saturate(count); }

INLINE int any(boolv m) {
#if defined(__AVX2__) && LANES <= 8
  int bits;
  __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(m));
  return bits != 0;
#else
  return across_min_i32(m)[0] != 0;
#endif
}

// Moves `*low` into `*high`, leaving behind what the addition rounded off.
#define CARRY(T)                                                      \
  INLINE void carry_##T(T##v *high, T##v *low) {                      \
    const T##v sum = *high + *low, taken = sum - *high;               \
    const T##v rest = (*high - (sum - taken)) + (*low - taken);       \
    *high = sum;                                                      \
    *low = where_##T(AS(bool, rest == rest), rest, splat_##T(0));     \
  }
CARRY(f32) CARRY(f64)

INLINE i32v philox(i64v key, i32v low, i32v high) {
  u32 k0 = key[0], k1 = (u64)key[0] >> 32;
  u32v c0 = (u32v)low, c1 = (u32v)high, c2 = {0}, c3 = {0};
  for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    const u64v a = AS(u64, c0) * 0xD2511F53, b = AS(u64, c2) * 0xCD9E8D57;
    c0 = AS(u32, b >> 32) ^ c1 ^ k0, c1 = AS(u32, b);
    c2 = AS(u32, a >> 32) ^ c3 ^ k1, c3 = AS(u32, a);
  }
  return (i32v)c0;
}
