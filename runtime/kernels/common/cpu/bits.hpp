// Where values lie in a record's bytes. Putting one adds its bits to zeroed bytes, and getting one adds to the value.

#pragma once

#include "vector.hpp"

namespace qg {

template <int Width>
QG_FN u32 get_bits(const u8* bytes, int at) {
  u64 found = 0;
  for (int i = 0; 8 * i < at % 8 + Width; ++i) found |= u64(bytes[at / 8 + i]) << 8 * i;
  return found >> at % 8 & ones(Width);
}

template <int Width>
QG_FN void put_bits(u8* bytes, int at, u32 v) {
  for (int i = 0; 8 * i < at % 8 + Width; ++i) bytes[at / 8 + i] |= u64(v & ones(Width)) << at % 8 >> 8 * i;
}

// Gives each of the low eight values a byte.
template <int Bits, class V>
QG_FN V spread(V v) {
  constexpr u64 fours = ones(4 * Bits), twos = ones(2 * Bits) * 0x100000001ull, each = ones(Bits) * 0x1000100010001ull;
  v = (v & fours) | (v >> 4 * Bits & fours) << 32;
  v = (v & twos) | (v >> 2 * Bits & twos) << 16;
  return (v & each) | (v >> Bits & each) << 8;
}

// A bit stream, in groups of eight values.
template <int Bits>
QG_FN void unpack(const u8* __restrict bytes, u8* __restrict codes, i64 groups) {
  if constexpr (8 % Bits == 0) {
    for (i64 i = 0; i < groups * Bits; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < 8 / Bits; ++j) codes[i * (8 / Bits) + j] = bytes[i] >> j * Bits & ones(Bits);
    }
  } else {
    typedef u64 Groups __attribute__((vector_size(4 * lanes)));
    i64 i = 0;
    for (; (groups - i - lanes / 2 + 1) * Bits >= 8; i += lanes / 2) {  // while each can be read as eight bytes
      Groups v;
#pragma GCC unroll 4
      for (int j = 0; j < lanes / 2; ++j) v[j] = read<u64>(bytes + (i + j) * Bits);
      write(codes + 8 * i, spread<Bits>(v));
    }
    for (; i < groups; ++i) {
      u64 v = 0;
      __builtin_memcpy(&v, bytes + i * Bits, Bits);
      write(codes + 8 * i, spread<Bits>(v));
    }
  }
}

template <int Bits>
QG_FN void pack(const u8* __restrict codes, u8* __restrict bytes, i64 groups) {
  if constexpr (8 % Bits == 0) {
    for (i64 i = 0; i < groups * Bits; ++i) {
      u8 byte = 0;
#pragma GCC unroll 8
      for (int j = 0; j < 8 / Bits; ++j) byte |= codes[i * (8 / Bits) + j] << j * Bits;
      bytes[i] = byte;
    }
  } else {
    for (i64 i = 0; i < groups; ++i) {
      u64 v = read<u64>(codes + 8 * i);
      v = (v & 0xff00ff00ff00ff) | (v >> 8 & 0xff00ff00ff00ff) << Bits;
      v = (v & 0xffff0000ffff) | (v >> 16 & 0xffff0000ffff) << 2 * Bits;
      v = u32(v) | v >> 32 << 4 * Bits;
      __builtin_memcpy(bytes + i * Bits, &v, Bits);
    }
  }
}

// Bits `Low..Low + Width` of `Count` values from the `First`, which lie `Step` bits apart from `Start`.
// Those of a record's first piece are `Alone`: nothing was got before them.
template <bool Alone, int Low, int Width, int First, int Count, int Start, int Step>
struct Run {
  static constexpr bool by_bytes = Step % 8 == 0 && Start % 8 + Width <= 8;
  static constexpr bool by_words = Step % 8 == 0 && Start % 8 == 0 && Width % 16 == 0;

  template <class T>
  static QG_FN void get(const u8* __restrict bytes, T* __restrict values) {
    // GCC would call memmove.
    if constexpr (Alone && sizeof(T) == 1 && Width == 8 && Step == 8 && by_bytes) __builtin_memcpy(values + First, bytes + Start / 8, Count);
    else for (int i = 0; i < Count; ++i) {
      T v = 0;
      if constexpr (by_bytes) v = bytes[Start / 8 + i * (Step / 8)] >> Start % 8 & ones(Width);
      else if constexpr (by_words) __builtin_memcpy(&v, bytes + Start / 8 + i * (Step / 8), Width / 8);
      else v = get_bits<Width>(bytes, Start + i * Step);
      values[First + i] = (Alone ? 0 : values[First + i]) | u32(v) << Low;
    }
  }

  template <class T>
  static QG_FN void put(u8* __restrict bytes, const T* __restrict values) {
    for (int i = 0; i < Count; ++i) {
      const u32 v = u32(values[First + i]) >> Low & ones(Width);
      if constexpr (by_bytes) bytes[Start / 8 + i * (Step / 8)] |= v << Start % 8;
      else if constexpr (by_words) __builtin_memcpy(bytes + Start / 8 + i * (Step / 8), &v, Width / 8);
      else put_bits<Width>(bytes, Start + i * Step, v);
    }
  }
};

template <bool Alone, int Low, int Width, int... Positions>
struct Listed {
  static constexpr int count = sizeof...(Positions), at[] = {Positions...};

  template <class T>
  static QG_FN void get(const u8* bytes, T* values) {
    for (int i = 0; i < count; ++i) values[i] = (Alone ? 0 : values[i]) | get_bits<Width>(bytes, at[i]) << Low;
  }

  template <class T>
  static QG_FN void put(u8* bytes, const T* values) {
    for (int i = 0; i < count; ++i) put_bits<Width>(bytes, at[i], u32(values[i]) >> Low);
  }
};

// Codes in base 3, in the bytes from `First` up to `End`.
template <int First, int End, int... Positions>
struct Trits {
  static constexpr int count = sizeof...(Positions), powers[] = {1, 3, 9, 27, 81};
  static constexpr int byte[] = {Positions / 5 ...}, digit[] = {Positions % 5 ...};

  static QG_FN void get(const u8* bytes, u8* codes) {
    for (int i = 0; i < count; ++i) codes[i] = u8(bytes[byte[i]] * powers[digit[i]]) * 3 >> 8;
  }

  static QG_FN void put(u8* bytes, const u8* codes) {
    for (int i = 0; i < count; ++i) bytes[byte[i]] += smaller<int>(codes[i], 2) * powers[4 - digit[i]];
    for (int i = First; i < End; ++i) bytes[i] = (bytes[i] * 256 + 242) / 243;
  }
};

// All that holds the `Count` values of one source in a record.
template <int Count, class... Pieces>
struct Placed {
  template <class T>
  static QG_FN void get(const u8* bytes, int size, T* values, i64 records) {
    for (i64 i = 0; i < records; ++i) (Pieces::get(bytes + i * size, values + i * Count), ...);
  }

  // What lies past the `count` that exist is zeroed first.
  template <class T>
  static QG_FN void put(u8* bytes, int size, T* values, i64 count, i64 records) {
    for (i64 i = count; i < records * Count; ++i) values[i] = 0;
    for (i64 i = 0; i < records; ++i) (Pieces::put(bytes + i * size, values + i * Count), ...);
  }
};

}  // namespace qg
