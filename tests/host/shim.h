// Just enough of a GPU to run qgen's CUDA source on the host. It stands in for hardware.cuh.
// A block's threads are coroutines, which take turns at every shuffle and barrier.

#define QG_FN inline
#define QG_CONST constexpr
#define QG_UNROLL
#define QG_ROLLED
#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)

struct Dim { unsigned x; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim;
void __syncthreads();
const unsigned* exchange_within_warp(unsigned value);
unsigned narrow_float(float value, int exponent, int mantissa, float largest);
float widen_float(unsigned code, int exponent, int mantissa);
float fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float), copysignf(float, float);
float fminf(float, float), fmaxf(float, float), fmaf(float, float, float), sqrtf(float);
float exp2f(float), logf(float), log2f(float), nextafterf(float, float);
}

inline unsigned __float_as_uint(float v) { return __builtin_bit_cast(unsigned, v); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float gpu_result(float v) { return v == v ? v : __uint_as_float(0x7fffffff); }
inline float __fadd_rn(float a, float b) { return gpu_result(a + b); }
inline float __fsub_rn(float a, float b) { return gpu_result(a - b); }
inline float __fmul_rn(float a, float b) { return gpu_result(a * b); }
inline float __fdiv_rn(float a, float b) { return gpu_result(a / b); }
inline float __fsqrt_rn(float a) { return gpu_result(sqrtf(a)); }
inline float __fmaf_rn(float a, float b, float c) { return gpu_result(fmaf(a, b, c)); }
inline float __fmaf_rd(float a, float b, float c) {
  const float near = fmaf(a, b, c);
  return double(near) - c > double(a) * b ? nextafterf(near, -__builtin_inff()) : near;
}
inline float __saturatef(float v) { return fminf(fmaxf(v, 0), 1); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __int2float_rn(int n) { return float(n); }
inline int __float2int_rz(float v) { return v != v ? 0 : v >= 0x1p31f ? 0x7fffffff : int(fmaxf(v, -0x1p31f)); }
inline int __float2int_rn(float v) { return __float2int_rz(rintf(v)); }
inline int __float2int_rd(float v) { return __float2int_rz(floorf(v)); }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline void atomicMax(unsigned* place, unsigned v) { *place = max(*place, v); }
inline void atomicAdd(unsigned* place, unsigned v) { *place += v; }
inline void atomicOr(unsigned* place, unsigned v) { *place |= v; }

inline unsigned long long joined(unsigned low, unsigned high) { return (unsigned long long)high << 32 | low; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return joined(low, high) >> n % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) { return joined(low, high) << n % 32 >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned r = 0;
  for (int i = 0; i < 4; ++i) r |= (joined(low, high) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return r;
}

inline float __shfl_xor_sync(unsigned, float v, unsigned bit) {
  const unsigned* lanes = exchange_within_warp(__float_as_uint(v));
  return __uint_as_float(lanes[threadIdx.x % 32 ^ bit]);
}

inline unsigned __reduce_max_sync(unsigned, unsigned v) {
  const unsigned* lanes = exchange_within_warp(v);
  for (int i = 0; i < 32; ++i) v = max(v, lanes[i]);
  return v;
}

namespace qg {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

namespace hw {

#ifdef QG_SOFTWARE_CASTS
constexpr bool has_fp8 = false;
#else
constexpr bool has_fp8 = true;
#endif

inline void follow_stream() {}
inline void fail(const char*) { __builtin_trap(); }
inline void prefetch(const u8*) {}
inline bool negative(float v) { return __float_as_uint(v) >> 31; }
inline float max(float a, float b) { return a != a || b != b ? gpu_result(a + b) : a > b || (a == b && negative(b)) ? a : b; }
inline float min(float a, float b) { return a != a || b != b ? gpu_result(a + b) : a < b || (a == b && negative(a)) ? a : b; }
inline float limit(float a, float b) { return min(max(a, -b), b); }
inline float at_least(float a, float b) { return copysignf(max(fabsf(a), b), a); }
inline float larger(float a, float b) { return gpu_result(copysignf(max(fabsf(a), fabsf(b)), negative(a) != negative(b) ? -1 : 1)); }

template <int Exponent, int Mantissa>
u32 narrow_pair(float low, float high, float largest) {
  return narrow_float(low, Exponent, Mantissa, largest) | narrow_float(high, Exponent, Mantissa, largest) << (1 + Exponent + Mantissa);
}

template <int E, int M>
u32 pairwise(float (*f)(float, float), u32 a, u32 b) {
  return narrow_pair<E, M>(f(widen_float(a & 0xffff, E, M), widen_float(b & 0xffff, E, M)),
                           f(widen_float(a >> 16, E, M), widen_float(b >> 16, E, M)), 0);
}

inline u32 max_bf16x2(u32 a, u32 b) { return pairwise<8, 7>(max, a, b); }
inline u32 min_bf16x2(u32 a, u32 b) { return pairwise<8, 7>(min, a, b); }
inline u32 larger_bf16x2(u32 a, u32 b) { return pairwise<8, 7>(larger, a, b); }
inline u32 max_f16x2(u32 a, u32 b) { return pairwise<5, 10>(max, a, b); }
inline u32 min_f16x2(u32 a, u32 b) { return pairwise<5, 10>(min, a, b); }
inline u32 larger_f16x2(u32 a, u32 b) { return pairwise<5, 10>(larger, a, b); }
inline u32 to_bf16x2(float low, float high) { return narrow_pair<8, 7>(low, high, 0); }
inline u32 to_f16x2(float low, float high) { return narrow_pair<5, 10>(low, high, 0); }
inline u32 to_e4m3x2(float low, float high) { return narrow_pair<4, 3>(low, high, 448); }
inline u32 to_e5m2x2(float low, float high) { return narrow_pair<5, 2>(low, high, 57344); }
inline u32 join(u16 low, u16 high) { return low | u32(high) << 16; }
inline u32 e4m3x2_to_f16x2(u32 pair) { return to_f16x2(widen_float(pair & 0xff, 4, 3), widen_float(pair >> 8 & 0xff, 4, 3)); }
inline float from_f16(u32 bits) { return widen_float(bits & 0xffff, 5, 10); }
inline float exp2(float v) { return gpu_result(exp2f(v)); }
inline float rsqrt(float v) { return gpu_result(1.0f / sqrtf(v)); }
inline float rough_reciprocal(float v) { return gpu_result(1.0f / v); }

// A product of two halves is exact in double, and the sum's second rounding is too fine to show.
template <int E, int M>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int n) { return float(double(widen_float(a >> n & 0xffff, E, M)) * widen_float(b >> n & 0xffff, E, M) + widen_float(c >> n & 0xffff, E, M)); };
  return narrow_pair<E, M>(half(0), half(16), 0);
}

inline u32 fma_bf16x2(u32 a, u32 b, u32 c) { return fma_pairs<8, 7>(a, b, c); }
inline u32 fma_f16x2(u32 a, u32 b, u32 c) { return fma_pairs<5, 10>(a, b, c); }
inline float reciprocal(float v) { return gpu_result(1.0f / v); }
inline u8* advance(u8* address, u32 count, u32 stride) { return address + u64(count) * stride; }
inline float is_greater(float a, float b) { return a > b; }
inline u32 to_int8(float v) { return __float2int_rn(v == v ? fminf(fmaxf(v, -128), 127) : 0) & 0xff; }
inline u32 to_int8x2(float low, float high, u32 above) { return to_int8(low) | to_int8(high) << 8 | above << 16; }

}  // namespace hw
}  // namespace qg
