// Decoding a chunk into pairs of 16-bit weights, as the tensor cores' left operand.
//
// A kind of codes gives a `pair` in units of 2^-unit, times its row's `lift`. That power of two keeps the weights in
// the format's range, and the epilogue takes both out again. A weight is rounded at most twice.

#pragma once

#include "chunk.cuh"

namespace qg {

// In place of a row: the two codes of a pair are of different rows, and each has its own half of a group's words.
constexpr int each_own = 2;

template <class Format>
struct Halves {
  static constexpr int mantissa = Format::is_bf16 ? 7 : 10, bias = Format::is_bf16 ? 127 : 15;
  static constexpr int tiny = bias - 1 + mantissa;  // bits, read as a subnormal, count 2^-tiny

  static QG_CONST u32 both(u32 half) { return half * 0x10001; }
  static QG_CONST u32 power(int exponent) { return both((exponent + bias) << mantissa); }
  static QG_FN u32 fma(u32 x, u32 y, u32 z) { return Format::is_bf16 ? hw::fma_bf16x2(x, y, z) : hw::fma_f16x2(x, y, z); }
  static QG_FN u32 of_row(u32 halves, int row) { return row == each_own ? halves : ampere::twice(halves, row); }
  static QG_FN u32 times(u32 x, u32 y) { return fma(x, y, both(0x8000)); }
};

// What a group of codes is decoded with. Each word has a half for each of the thread's rows, unless a kind says otherwise.
template <int Count> struct Group { u32 at[Count]; };

// `constant`: it is `zero`. `whole`: a small integer is added to that. `nearest`: any offset and shift are split into
// the code nearest to zero and a rest, so that nothing cancels after it was rounded.
enum class Zero { constant, whole, nearest };

// Values that are `code - zero`. Masked in place, a pair of codes is already a pair of subnormal numbers.
template <class Format, class Facts>
struct IntegerPairs : Halves<Format> {
  using H = Halves<Format>;
  static constexpr int table_bytes = 0, unit = Facts::unit;
  static constexpr bool has_rest = Facts::zero_kind == Zero::nearest;
  using Group = qg::Group<1 + (Facts::zero_kind != Zero::constant) + has_rest>;

  static QG_FN Group group(const Terms (&terms)[2], const float (&lifts)[2]) {
    float zeros[2], rests[2];
    QG_UNROLL for (int i = 0; i < 2; ++i) {
      const auto [scale, offset, shift, choice] = terms[i];
      zeros[i] = Facts::zero + offset;
      if constexpr (has_rest) {
        const float wanted = __fmaf_rn(__fmaf_rn(-shift, hw::rough_reciprocal(scale), offset), 1 / Facts::step, Facts::zero);
        zeros[i] = __fadd_rn(__fadd_rn(fminf(fmaxf(wanted, 0.0f), ones(Facts::bits)), 0x1.8p23f), -0x1.8p23f);
        rests[i] = (((zeros[i] - Facts::zero) * Facts::step - offset) * scale + shift) * lifts[i] * (two_to(-unit) / Facts::step);
      }
    }
    Group group{Format::cast_pair(terms[0].scale * lifts[0], terms[1].scale * lifts[1])};
    if constexpr (Facts::zero_kind != Zero::constant) group.at[1] = negated(zeros[0], zeros[1]);
    if constexpr (has_rest) group.at[2] = Format::cast_pair(rests[0], rests[1]);
    return group;
  }

  static QG_FN u32 negated(float a, float b) { return Format::cast_pair(a * -two_to(-smaller(unit, 126)), b * -two_to(-smaller(unit, 126))); }

  static QG_FN u32 pair(u32 slot, int place, int high, int row, const Group& group, const u8*) {
    const u32 codes = slot >> 8 * high & H::both(ones(Facts::bits) << place);
    if constexpr (Facts::fused) {  // zero is a power of two, so that its product with the scale is exact
      const u32 scales = place ? H::times(group.at[0], H::power(-place)) : group.at[0];
      if (Facts::zero == 0) return H::times(codes, H::of_row(scales, row));
      return H::fma(codes, H::of_row(scales, row), H::of_row(H::times(group.at[0], H::both(0x8000 | u32(Facts::zero))), row));
    }
    u32 zeros = negated(Facts::zero, Facts::zero), exact;
    if constexpr (Facts::zero_kind != Zero::constant) zeros = group.at[1];
    if constexpr (unit == 0) {  // fp16 has too few exponents to spare, so the codes count up from 1024 instead
      zeros = H::fma(H::power(H::mantissa - place), H::power(0) | H::both(0x8000), zeros);
      exact = H::fma(codes | H::power(H::mantissa), H::power(-place), H::of_row(zeros, row));
    } else {
      exact = H::fma(codes, H::power(H::bias - place), H::of_row(zeros, row));
    }
    if constexpr (has_rest) return H::fma(exact, H::of_row(group.at[0], row), H::of_row(group.at[2], row));
    return Facts::scaled ? H::times(exact, H::of_row(group.at[0], row)) : exact;
  }
};

// Small floats: the sign and the magnitude move into place. Subnormals come out right.
template <class Format, class Facts>
struct FloatPairs : Halves<Format> {
  using H = Halves<Format>;
  static constexpr int table_bytes = 0, lowest = H::mantissa - Facts::mantissa;
  using Group = qg::Group<1>;

  static QG_FN Group group(const Terms (&terms)[2], const float (&lifts)[2]) {
    return {Format::cast_pair(terms[0].scale * lifts[0], terms[1].scale * lifts[1])};
  }

  static QG_FN u32 pair(u32 slot, int place, int high, int row, const Group& group, const u8*) {
    constexpr int bits = Facts::bits;
    constexpr u32 signs = H::both(0x8000), magnitudes = H::both(ones(bits - 1) << lowest);
    const int from = place + 8 * high;
    u32 pair = (shifted(slot, 16 - bits - from) & signs) | (shifted(slot, lowest - from) & magnitudes);
    if (lowest + 2 * bits <= 16 && place <= lowest) {  // one product makes both copies, where they do not meet
      pair = (slot >> 8 * high & H::both(ones(bits) << place)) * ((1 << (16 - bits - place)) + (1 << (lowest - place))) & (signs | magnitudes);
    }
    if constexpr (Facts::raise) pair = H::times(pair, H::power(Facts::raise));
    return Facts::scaled ? H::times(pair, H::of_row(group.at[0], row)) : pair;
  }
};

// Each lane has a copy of a table in its own bank of shared memory.
template <int Entries>
struct Banked {
  static constexpr int table_bytes = 128 * Entries;

  template <int Threads, class Entry>
  static QG_FN void fill(u8* table, Entry entry) {
    for (u32 i = threadIdx.x; i < table_bytes / 16; i += Threads) {
      const u32 word = entry(i / 8);
      reinterpret_cast<Unit<16>*>(table)[i] = {{word, word, word, word}};
    }
  }

  static QG_FN u32 bank() { return threadIdx.x % 32 * 4; }
  static QG_FN u32 start_of(float choice, u32 bytes) { return bits_of(choice * from_bits(bytes)); }  // exact, as a subnormal
};

// Up to four bits: two codes find their pair of values at once. A choice of formats is a choice of tables.
template <class Format, class Facts>
struct PairTable : Halves<Format>, Banked<Facts::tables << 2 * Facts::bits> {
  using H = Halves<Format>;
  static constexpr int bits = Facts::bits, choices = Facts::tables > 1;
  using Group = qg::Group<1 + Facts::splits_scale + choices>;

  template <int Threads>
  static QG_FN void prepare(u8* table) {
    PairTable::template fill<Threads>(table, [](u32 i) {
      const u32 first = i >> 2 * bits << bits;
      return Format::cast_pair(Facts::value(first + (i & ones(bits))), Facts::value(first + (i >> bits & ones(bits))));
    });
  }

  // Where both the values and the scale would be rounded, the scale is the sum of two halves.
  static QG_FN Group group(const Terms (&terms)[2], const float (&lifts)[2]) {
    const float a = terms[0].scale * lifts[0], b = terms[1].scale * lifts[1];
    Group group{Format::cast_pair(a, b)};
    if constexpr (Facts::splits_scale) group.at[1] = Format::cast_pair(a - Format::decode(group.at[0] & 0xffff), b - Format::decode(group.at[0] >> 16));
    if constexpr (choices) {
      group.at[1 + Facts::splits_scale] = __byte_perm(PairTable::start_of(terms[0].choice, 128 << 2 * bits), PairTable::start_of(terms[1].choice, 128 << 2 * bits), 0x5410);
    }
    return group;
  }

  static QG_FN u32 pair(u32 slot, int place, int high, int row, const Group& group, const u8* table) {
    u32 start = PairTable::bank();
    if constexpr (choices) start += group.at[1 + Facts::splits_scale] >> 16 * row & 0xffff;
    const u32 codes = __byte_perm(slot, 0, 0x3120) & in_bytes(ones(bits) << place), steps = (128 >> place) * (1 + (1 << (16 + bits)));
    const u32 pair = *reinterpret_cast<const u32*>(table + ampere::dot_of_halves(steps, codes, high, start));
    if constexpr (Facts::splits_scale) return H::fma(pair, H::of_row(group.at[0], row), H::times(pair, H::of_row(group.at[1], row)));
    return Facts::scaled ? H::times(pair, H::of_row(group.at[0], row)) : pair;
  }
};

// Anything else: each code finds its value, and is decoded in fp32. A word here is one row's.
template <class Format, class Facts>
struct ValueTable : Banked<Facts::tables << Facts::bits> {
  using Group = qg::Group<8>;  // what nothing reads is dropped

  template <int Threads>
  static QG_FN void prepare(u8* table) { ValueTable::template fill<Threads>(table, [](u32 i) { return bits_of(Facts::value(i)); }); }

  static QG_FN Group group(const Terms (&terms)[2], const float (&lifts)[2]) {
    Group group;
    QG_UNROLL for (int i = 0; i < 2; ++i) {
      const auto [scale, offset, shift, choice] = terms[i];
      group.at[i] = bits_of(scale * lifts[i]), group.at[2 + i] = bits_of(offset / Facts::step);
      group.at[4 + i] = bits_of(shift / Facts::step * lifts[i]), group.at[6 + i] = ValueTable::start_of(choice, 128 << Facts::bits);
    }
    return group;
  }

  static QG_CONST bool reads(int word) { return Facts::words >> word & 1; }

  static QG_FN u32 pair(u32 slot, int place, int high, int row, const Group& group, const u8* table) {
    const u32 codes = slot & in_bytes(ones(Facts::bits) << place), start = ValueTable::bank() + (reads(6) ? group.at[6 + row] : 0);
    float values[2];
    QG_UNROLL for (int i = 0; i < 2; ++i) {
      values[i] = *reinterpret_cast<const float*>(table + __dp4a(codes, (128u >> place) << 8 * (high + 2 * i), start));
      if (reads(2)) values[i] -= from_bits(group.at[2 + row]);
      values[i] *= from_bits(group.at[row]);
      if (reads(4)) values[i] += from_bits(group.at[4 + row]);
    }
    return Format::cast_pair(values[0], values[1]);
  }
};

// A thread's share of one chunk.
template <class Layout, class Kind, class Facts>
struct PairDecoder {
  using Group = typename Kind::Group;
  using Fields = ChunkFields<Layout>;
  static constexpr int operand_bits = 16, steps = 4, chunk_bytes = Layout::size, table_bytes = Kind::table_bytes;
  static constexpr int group = Layout::group, unit = Facts::unit;
  static constexpr bool shares_groups = group <= 32;
  static constexpr int own_groups = (shares_groups ? 32 : chunk_depth) / group;

  typename Layout::Codes::Held codes;
  Group groups[own_groups];

  template <int Threads>
  static QG_FN void prepare(u8* table) { if constexpr (table_bytes > 0) Kind::template prepare<Threads>(table); }

  static QG_FN int lift(const RowScale& row) { return Facts::scaled ? larger(-126, smaller(Facts::most_lift, Facts::top - row.exponent)) : 0; }

  struct Reader {
    typename Layout::Codes codes;
    typename Fields::Reader fields;

    QG_FN Reader(u32 chunk, u32 lane) : codes(chunk, lane), fields(chunk, lane) {}
  };

  QG_FN void load(const Reader& reader, const u8* chunks, const float (&lifts)[2]) {
    codes = reader.codes.load(chunks);
    const Fields fields = reader.fields.load(chunks);
    QG_UNROLL for (int i = 0; i < own_groups; ++i) groups[i] = Kind::group({fields.terms(0, i * group), fields.terms(1, i * group)}, lifts);
  }

  QG_FN Group group_at(int column) const {
    Group found = groups[column / group % own_groups];
    QG_UNROLL for (int i = 0; i < shares_groups * sizeof(Group) / 4; ++i) {
      if (Facts::words >> i & 1) found.at[i] = ampere::from_quad(found.at[i], column / 32);
    }
    return found;
  }

  QG_FN void decode(u32 (&left)[steps][4], int slice, const u8* table) const {
    const typename Layout::SliceCodes slots(codes.at + slice * Layout::SliceCodes::bits);
    Group own;
    QG_UNROLL for (int i = 0; i < 4 * steps; ++i) {
      const int row = i % 2, column = i / 2 * 8, slot = i / 4 * 2 + row;
      if (row == 0 && column % group == 0) own = group_at(slice * slice_depth + column);
      left[i / 4][i % 4] = Kind::pair(slots.at[slot], slots.place(slot), i / 2 % 2, row, own, table);
    }
  }
};

}  // namespace qg
