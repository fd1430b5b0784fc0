// Every instruction that C++ cannot spell. Nothing else in a kernel is specific to a GPU.

#pragma once

#define QG_FN __device__ __forceinline__
#define QG_CONST __host__ __device__ constexpr
#define QG_UNROLL _Pragma("unroll")
#define QG_ROLLED _Pragma("unroll 1")

extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, decltype(sizeof 0));

namespace qg {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

namespace hw {

#if __CUDA_ARCH__ >= 890 && !defined(QG_SOFTWARE_CASTS)
constexpr bool has_fp8 = true;
#else
constexpr bool has_fp8 = false;
#endif

// Waits for the stream's earlier work, then lets the next kernel start its own preamble.
QG_FN void follow_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A device-side assertion, as PyTorch's indexing raises.
QG_FN void fail(const char* message) {
  __assertfail(message, "qgen", 0, "", 1);
  __builtin_unreachable();
}

// Into the L2 cache, which every writer goes through: this is safe before `follow_stream`.
QG_FN void prefetch(const u8* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

#define QG_BINARY(name, type, kind, instruction)              \
  QG_FN type name(type a, type b) {                           \
    type r;                                                   \
    asm(instruction " %0, %1, %2;" : "=" kind(r) : kind(a), kind(b)); \
    return r;                                                 \
  }

// These keep NaN, and put -0 below +0.
QG_BINARY(max, float, "f", "max.NaN.f32")
QG_BINARY(min, float, "f", "min.NaN.f32")
QG_BINARY(max_bf16x2, u32, "r", "max.NaN.bf16x2")
QG_BINARY(min_bf16x2, u32, "r", "min.NaN.bf16x2")
QG_BINARY(max_f16x2, u32, "r", "max.NaN.f16x2")
QG_BINARY(min_f16x2, u32, "r", "min.NaN.f16x2")

// `limit` clamps to -b..b, and `at_least` pushes out of it. The `larger` pair gives the larger magnitudes, with any signs.
#if __CUDA_ARCH__ >= 860
QG_BINARY(limit, float, "f", "min.NaN.xorsign.abs.f32")
QG_BINARY(at_least, float, "f", "max.NaN.xorsign.abs.f32")
QG_BINARY(larger_bf16x2, u32, "r", "max.NaN.xorsign.abs.bf16x2")
QG_BINARY(larger_f16x2, u32, "r", "max.NaN.xorsign.abs.f16x2")
#else
QG_FN float limit(float a, float b) { return min(max(a, -b), b); }
QG_FN float at_least(float a, float b) { return copysignf(max(fabsf(a), b), a); }
QG_FN u32 larger_bf16x2(u32 a, u32 b) { return max_bf16x2(a & 0x7fff7fff, b & 0x7fff7fff); }
QG_FN u32 larger_f16x2(u32 a, u32 b) { return max_f16x2(a & 0x7fff7fff, b & 0x7fff7fff); }
#endif

#define QG_PAIR(name, type, kind, instruction)                          \
  QG_FN u32 name(float low, float high) {                               \
    type r;                                                             \
    asm(instruction " %0, %1, %2;" : "=" kind(r) : "f"(high), "f"(low)); \
    return r;                                                           \
  }

// Two casts to nearest even. NaN becomes the positive all-ones pattern; only the 8-bit ones saturate.
QG_PAIR(to_bf16x2, u32, "r", "cvt.rn.bf16x2.f32")
QG_PAIR(to_f16x2, u32, "r", "cvt.rn.f16x2.f32")
QG_PAIR(to_e4m3x2, u16, "h", "cvt.rn.satfinite.e4m3x2.f32")
QG_PAIR(to_e5m2x2, u16, "h", "cvt.rn.satfinite.e5m2x2.f32")

// The second of two casts does this for nothing.
QG_FN u32 join(u16 low, u16 high) {
  u32 r;
  asm("mov.b32 %0, {%1, %2};" : "=r"(r) : "h"(low), "h"(high));
  return r;
}

QG_FN u32 e4m3x2_to_f16x2(u32 pair) {
  u32 r;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(u16(pair)));
  return r;
}

QG_FN float from_f16(u32 bits) {
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(u16(bits)));
  return r;
}

#define QG_UNARY(name, instruction)                  \
  QG_FN float name(float a) {                        \
    float r;                                         \
    asm(instruction " %0, %1;" : "=f"(r) : "f"(a)); \
    return r;                                        \
  }

// Within two units in the last place.
QG_UNARY(exp2, "ex2.approx.ftz.f32")
QG_UNARY(rsqrt, "rsqrt.approx.f32")
QG_UNARY(rough_reciprocal, "rcp.approx.ftz.f32")

#define QG_FMA(name, type)                                                     \
  QG_FN u32 name(u32 a, u32 b, u32 c) {                                        \
    asm("fma.rn." type " %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c)); \
    return c;                                                                  \
  }

QG_FMA(fma_bf16x2, "bf16x2")
QG_FMA(fma_f16x2, "f16x2")

// Correctly rounded where neither `v` nor the result is subnormal: __frcp_rn without its range check.
QG_FN float reciprocal(float v) {
  const float r = rough_reciprocal(v);
  return __fmaf_rn(r, __fmaf_rn(-v, r, 1.0f), r);
}

// One instruction, which the compiler would otherwise regroup into several.
QG_FN u8* advance(u8* address, u32 count, u32 stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
  __builtin_assume(__isGlobal(address));
  return address;
}

// 1 or 0.
QG_BINARY(is_greater, float, "f", "set.gt.f32.f32")

// Two bytes below the low half of `above`: to nearest even, saturating, and with 0 for NaN.
QG_FN u32 to_int8x2(float low, float high, u32 above) {
  u32 r;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(above));
  return r;
}

}  // namespace hw
}  // namespace qg
