// Counter-based random bits, as `lower/random.py` describes them.

// Every lane has the same key.
INLINE i32v splitmix(i64v keys, i64v position) {
  const u64 key = keys[0];
  u64 start = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
  start = (start ^ start >> 27) * 0x94D049BB133111EB;
  u64v z = (u64v)position * 0x9E3779B97F4A7C15 + start;
  z = (z ^ z >> 33) * 0x62A9D9ED799705F5;
  z = (z ^ z >> 28 ^ key) * 0xCB24D0A5C88C35B3;
  return __builtin_convertvector(z >> 32, i32v);
}
