// Counter-based random bits.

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
