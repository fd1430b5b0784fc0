// Vectors, in the extension that GCC and Clang share. Only this file names an instruction.

#pragma once

#define QG_FN inline __attribute__((always_inline))
#define QG_LAMBDA __attribute__((always_inline))
#define QG_APART __attribute__((noinline))

namespace qg {

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#ifdef __AVX2__
constexpr int lanes = 8;
#define QG_LANES(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
constexpr int lanes = 4;
#define QG_LANES(f) f(0), f(1), f(2), f(3)
#endif

typedef float Floats __attribute__((vector_size(4 * lanes)));
typedef int Ints __attribute__((vector_size(4 * lanes)));  // bits, or truths of all ones
typedef u32 Words __attribute__((vector_size(4 * lanes)));
typedef short Shorts __attribute__((vector_size(4 * lanes)));
typedef char Bytes __attribute__((vector_size(4 * lanes)));
typedef u8 FewBytes __attribute__((vector_size(lanes)));
typedef u16 FewShorts __attribute__((vector_size(2 * lanes)));

#ifdef __clang__
#define QG_SHUFFLE(a, b, f) __builtin_shufflevector(a, b, QG_LANES(f))
#else
#define QG_SHUFFLE(a, b, f) __builtin_shuffle(a, b, Ints{QG_LANES(f)})
#endif

template <class... Items> struct List {};
template <int... Values> struct Numbers {};
template <int End, int... Later> struct UpTo : UpTo<End - 1, End - 1, Later...> {};
template <int... Values> struct UpTo<0, Values...> : Numbers<Values...> {};
template <class T> constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T ceil_div(T a, i64 b) { return (a + b - 1) / b; }
constexpr u32 ones(int count) { return count < 32 ? (1u << count) - 1 : ~0u; }
constexpr float infinity() { return __builtin_inff(); }
constexpr float not_a_number() { return __builtin_nanf(""); }

template <class T>
QG_FN T read(const void* from) {
  T v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T> QG_FN void write(void* to, T v) { __builtin_memcpy(to, &v, sizeof v); }

QG_FN Floats one(float v) { return v - Floats{}; }
QG_FN Ints all_of(int v) { return v + Ints{}; }
QG_FN Ints iota() { return Ints{QG_LANES()}; }
QG_FN Ints bits_of(Floats v) { return (Ints)v; }
QG_FN Floats from_bits(Ints v) { return (Floats)v; }
QG_FN Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
QG_FN Ints truncated(Floats v) { return __builtin_convertvector(v, Ints); }
QG_FN Ints shifted_left(Ints v, int by) { return (Ints)((Words)v << by); }
QG_FN Ints shifted_right(Ints v, int by) { return (Ints)((Words)v >> by); }
QG_FN Ints added(Ints a, u32 b) { return (Ints)((Words)a + b); }

QG_FN Floats load(const float* from) { return read<Floats>(from); }
QG_FN Ints load(const int* from) { return read<Ints>(from); }
QG_FN void store(float* to, Floats v) { write(to, v); }
QG_FN void store(int* to, Ints v) { write(to, v); }

// What is stored fits. GCC converts between these sizes a lane at a time.
#if defined(__AVX2__) && !defined(__clang__)
typedef i64 Longs __attribute__((vector_size(16)));
typedef char HalfBytes __attribute__((vector_size(16)));
QG_FN Ints load(const u8* from) { return __builtin_ia32_pmovzxbd256((HalfBytes)Longs{read<i64>(from), 0}); }
QG_FN Ints load(const i8* from) { return __builtin_ia32_pmovsxbd256((HalfBytes)Longs{read<i64>(from), 0}); }
QG_FN Ints load(const u16* from) { return __builtin_ia32_pmovzxwd256(read<short __attribute__((vector_size(16)))>(from)); }
QG_FN auto packed(Ints v) { return __builtin_ia32_packusdw128(__builtin_ia32_si_si256(v), __builtin_ia32_vextractf128_si256(v, 1)); }
QG_FN void store(u16* to, Ints v) { write(to, packed(v)); }
QG_FN void store(u8* to, Ints v) { write(to, ((Longs)__builtin_ia32_packuswb128(packed(v), packed(v)))[0]); }
QG_FN Shorts load_shorts(const u8* from) { return __builtin_ia32_pmovzxbw256(read<HalfBytes>(from)); }
template <int Half> QG_FN Floats from_halves(Shorts v) { return __builtin_ia32_vcvtph2ps256((decltype(packed(Ints{})))__builtin_ia32_vextractf128_si256((Ints)v, Half)); }
#define QG_FROM_HALVES(v) __builtin_ia32_vcvtph2ps256(packed(v))
#else
QG_FN Ints load(const u8* from) { return __builtin_convertvector(read<FewBytes>(from), Ints); }
QG_FN Ints load(const u16* from) { return __builtin_convertvector(read<FewShorts>(from), Ints); }
QG_FN void store(u16* to, Ints v) { write(to, __builtin_convertvector(v, FewShorts)); }
QG_FN void store(u8* to, Ints v) { write(to, __builtin_convertvector(v, FewBytes)); }
#endif

template <class T>
QG_FN auto gather(const T* from, Ints index) {
  decltype(load(from)) v;
  for (int i = 0; i < lanes; ++i) v[i] = from[index[i]];
  return v;
}

// The table can be read for two vectors at least.
template <int Size>
QG_FN Floats look_up(const float* table, Ints index) {
  if constexpr (Size == 1) return one(table[0]);
#ifdef __AVX2__
  if constexpr (Size <= 4) return __builtin_ia32_vpermilvarps256(Floats{table[0], table[1], table[2], table[3], table[0], table[1], table[2], table[3]}, index);
#endif
#ifndef __clang__
  if constexpr (Size <= lanes) return __builtin_shuffle(load(table), index);
  if constexpr (Size <= 2 * lanes) return __builtin_shuffle(load(table), load(table + lanes), index);
#endif
  return gather(table, index);
}

// One instruction each, which the compiler does not always find. NaN gives the bound.
#ifdef __AVX2__
QG_FN Floats at_most(Floats v, Floats high) { return __builtin_ia32_minps256(v, high); }
QG_FN Floats at_least(Floats v, Floats low) { return __builtin_ia32_maxps256(v, low); }
QG_FN Floats round_even(Floats v) { return __builtin_ia32_roundps256(v, 8); }
QG_FN Floats trunc(Floats v) { return __builtin_ia32_roundps256(v, 11); }
#else
QG_FN Floats at_most(Floats v, Floats high) { return v < high ? v : high; }
QG_FN Floats at_least(Floats v, Floats low) { return v > low ? v : low; }

template <class Round>
QG_FN Floats on_magnitude(Floats v, Round round) {
  const Floats size = from_bits(bits_of(v) & 0x7fffffff);
  return size < 0x1p23f ? from_bits(bits_of(round(size)) | (bits_of(v) ^ bits_of(size))) : v;
}

QG_FN Floats round_even(Floats v) { return on_magnitude(v, [](Floats size) { return size + 0x1p23f - 0x1p23f; }); }
QG_FN Floats trunc(Floats v) { return on_magnitude(v, [](Floats size) { return to_floats(truncated(at_most(size, one(0x1p23f)))); }); }
#endif

#if defined(__AVX2__) && !defined(__clang__)
QG_FN Ints larger(Ints a, Ints b) { return __builtin_ia32_pmaxsd256(a, b); }
#else
QG_FN Ints larger(Ints a, Ints b) { return a > b ? a : b; }
#endif

// Within each 16 bytes, the items of one half of `a` and of `b`, in turn.
template <int Half, class V, int... Places>
QG_FN V interleaved(V a, V b, Numbers<Places...>) {
  constexpr int count = sizeof...(Places), each = 16 / sizeof a[0];
#define QG_TAKEN (Places / each * each + Half * each / 2 + Places % each / 2 + Places % 2 * count)...
#ifdef __clang__
  return __builtin_shufflevector(a, b, QG_TAKEN);
#else
  return __builtin_shuffle(a, b, V{QG_TAKEN});
#endif
}

template <int Half, class V> QG_FN V interleaved(V a, V b) { return interleaved<Half>(a, b, UpTo<sizeof a / sizeof a[0]>{}); }

// These are for products, whose bits are not promised.
#ifdef __AVX2__
QG_FN Floats multiply_add(Floats a, Floats b, Floats c) { return __builtin_ia32_vfmaddps256(a, b, c); }
QG_FN Ints pair_dots(Shorts a, Shorts b) { return __builtin_ia32_pmaddwd256(a, b); }
QG_FN Shorts small_pair_dots(Bytes below_128, Bytes b) { return __builtin_ia32_pmaddubsw256(below_128, b); }
QG_FN Bytes look_up(const i8* table, Bytes below_16) { return __builtin_ia32_pshufb256(read<Bytes>(table), below_16); }
#endif
QG_FN Shorts low_bytes(Bytes v) { return (Shorts)shifted_left((Ints)v, 8) >> 8; }
QG_FN Shorts high_bytes(Bytes v) { return (Shorts)v >> 8; }
#ifndef __AVX2__
QG_FN Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
QG_FN Ints pair_dots(Shorts a, Shorts b) { return (shifted_left((Ints)(a * b), 16) >> 16) + ((Ints)(a * b) >> 16); }
QG_FN Shorts small_pair_dots(Bytes a, Bytes b) { return low_bytes(a) * low_bytes(b) + high_bytes(a) * high_bytes(b); }
QG_FN Bytes look_up(const i8* table, Bytes below_16) {
  for (int i = 0; i < 4 * lanes; ++i) below_16[i] = table[below_16[i] & 15];
  return below_16;
}
#endif

// While one lives, its thread rounds to nearest and keeps subnormals, whatever the process has set.
struct ExactArithmetic {
#ifdef __x86_64__
  const u32 before = __builtin_ia32_stmxcsr();
  ExactArithmetic() { __builtin_ia32_ldmxcsr(0x1f80); }
  ~ExactArithmetic() { __builtin_ia32_ldmxcsr(before); }
#else
  u64 before;
  ExactArithmetic() { asm volatile("mrs %0, fpcr\n msr fpcr, xzr" : "=&r"(before) : : "memory"); }
  ~ExactArithmetic() { asm volatile("msr fpcr, %0" : : "r"(before) : "memory"); }
#endif
};

}  // namespace qg
