// Decoding a chunk for the 8-bit tensor cores. They get each code's exact value, and the scales apply to the sums.

#pragma once

#include "chunk.cuh"

namespace qg {

// Each kind gives four values in units of 2^-unit. `zeros` has the zero point in each byte.
template <class Facts>
struct IntegersAsInt8 {
  static QG_FN u32 quad(u32 slot, int place, u32 zeros) {
    constexpr int spare = 8 - Facts::bits;
    if constexpr (Facts::centred) return (slot << (spare - place) & in_bytes(ones(Facts::bits) << spare)) ^ in_bytes(128);
    return ((slot >> place & in_bytes(ones(Facts::bits))) + (in_bytes(128) - zeros)) ^ in_bytes(128);
  }
};

// Up to 16, e4m3's bits count in even steps.
template <class Facts>
struct IntegersAsE4M3 {
  static QG_FN u32 quad(u32 slot, int place, u32 zeros) {
    const u32 codes = slot >> place & in_bytes(ones(Facts::bits));
    const u32 signs = Facts::centred ? ~(slot << (8 - Facts::bits - place)) : zeros + in_bytes(127) - codes;
    return ampere::distances(codes, zeros) | (signs & in_bytes(128));
  }
};

template <class Facts>
struct FloatsAsFp8 {
  static QG_FN u32 quad(u32 slot, int place, u32) {
    if constexpr (Facts::bits == 8) return slot;
    const u32 magnitudes = shifted(slot, Facts::lowest - place) & in_bytes(ones(Facts::bits - 1) << Facts::lowest);
    return magnitudes | (slot << (8 - Facts::bits - place) & in_bytes(128));
  }
};

// A thread's share of one chunk.
template <class Layout, class Kind, class Facts>
struct QuadDecoder {
  using Fields = ChunkFields<Layout>;
  static constexpr int operand_bits = 8, steps = 2, chunk_bytes = Layout::size, table_bytes = 0;
  static constexpr int group = Layout::group, unit = Facts::unit;

  typename Layout::Codes::Held codes;
  float scales[chunk_depth / group][2];
  u32 zeros[chunk_depth / group][2];

  template <int Threads> static QG_FN void prepare(u8*) {}
  static QG_FN int lift(const RowScale&) { return 0; }

  // These tensor cores want four neighbouring columns, which are two bytes of each of two lanes' words.
  struct Reader {
    typename Layout::Codes codes;
    typename Fields::Reader fields;
    u32 selector;

    QG_FN Reader(u32 chunk, u32 lane) : codes(chunk, (lane & ~3) + lane % 2 * 2), fields(chunk, lane), selector(ampere::kept(0x6420 + (lane & 2) / 2 * 0x1111)) {}
  };

  QG_FN void load(const Reader& reader, const u8* chunks, const float (&)[2]) {
    const auto low = reader.codes.load(chunks), high = reader.codes.template load<1>(chunks);
    QG_UNROLL for (int i = 0; i < codes.size; ++i) codes.at[i] = __byte_perm(low.at[i], high.at[i], reader.selector);
    const Fields fields = reader.fields.load(chunks);
    QG_UNROLL for (int i = 0; i < 2 * chunk_depth / group; ++i) {
      const Terms terms = fields.terms(i % 2, i / 2 * group);
      scales[i / 2][i % 2] = terms.scale;
      zeros[i / 2][i % 2] = Facts::offsets ? __byte_perm(bits_of(terms.offset + (0x1.8p23f + Facts::zero)), 0, 0) : in_bytes(u32(Facts::zero));
    }
  }

  QG_FN void decode(u32 (&left)[steps][4], int slice, const u8*) const {
    const typename Layout::SliceCodes slots(codes.at + slice * Layout::SliceCodes::bits);
    QG_UNROLL for (int i = 0; i < slice_slots; ++i) left[i / 4][i % 4] = Kind::quad(slots.at[i], slots.place(i), zeros[slice * slice_depth / group][i % 2]);
  }
};

}  // namespace qg
