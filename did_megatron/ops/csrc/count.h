// Alignment counts pass 1e2400, and one row of a table can span more than a double's range,
// so every count carries an exponent of its own.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define DID_INLINE __device__ inline
#else
#define DID_INLINE inline
#endif

namespace did {

// mantissa * 2^(256 * scale). The mantissa lies in [1, 2^256), or the whole count is {0, 0}.
struct Count {
  double mantissa;
  int64_t scale;
};

DID_INLINE Count operator+(Count a, Count b) {
  const Count large = a.scale >= b.scale ? a : b;
  const Count small = a.scale >= b.scale ? b : a;
  double sum = large.mantissa;
  if (small.scale == large.scale) sum += small.mantissa;
  if (small.scale == large.scale - 1) sum += small.mantissa * 0x1p-256;
  return sum < 0x1p256 ? Count{sum, large.scale} : Count{sum * 0x1p-256, large.scale + 1};
}

// before * after / total, which is at most 1.
DID_INLINE double share_of(Count before, Count after, Count total) {
  const double share = before.mantissa * after.mantissa / total.mantissa;
  const int64_t scale = before.scale + after.scale - total.scale;
  return scale == 0 ? share : ldexp(share, static_cast<int>(256 * scale));
}

}  // namespace did
