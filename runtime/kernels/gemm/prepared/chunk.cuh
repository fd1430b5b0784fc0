// Reading a chunk of a prepared tensor: 16 rows by 128 columns. core/prepared/layout.py says where its bits lie.

#pragma once

#include "kernels/common/cuda/ampere.cuh"
#include "kernels/common/cuda/formats.cuh"

namespace qg {

constexpr int chunk_rows = 16, chunk_depth = 128, slice_depth = 64, slice_slots = 8;

QG_CONST u32 in_bytes(u32 byte) { return byte * 0x01010101; }
QG_CONST int log2_of(int n) { return n > 1 ? 1 + log2_of(n / 2) : 0; }
QG_FN u32 shifted(u32 word, int left) { return left >= 0 ? word << left : word >> -left; }

template <int Offset, int Size, int First> struct Plane { static constexpr int offset = Offset, size = Size, first = First; };

template <int Holders, int Size, class... Planes>
struct Stream {
  using Held = Words<8 * larger(1, Size)>;

  u32 places[5];  // of a lane's bytes in the planes of each size, from the start of a stage's chunks

  QG_FN Stream(u32 chunk, u32 lane) {
    QG_UNROLL for (int i = 0; i < 5; ++i) {
      if (((Planes::size == 1 << i) || ...)) places[i] = ampere::kept(chunk + (lane / (32 / Holders) << i));
    }
  }

  template <int HoldersOn = 0>
  QG_FN Held load(const u8* chunks) const {
    Held held;
    (load_unit<Planes::size>(held, Planes::first, chunks + places[log2_of(Planes::size)] + Planes::offset + HoldersOn * Planes::size), ...);
    return held;
  }
};

// Some bits of a slot's four codes, which move from bit `From` of a word's bytes to bit `To`. A slot's first stays put.
template <int Slot, int Word, int From, int To, int Width, bool First>
struct Run {
  static QG_FN void add(u32 (&slots)[slice_slots], const u32* words) {
    constexpr u32 mask = in_bytes(ones(Width) << To);
    slots[Slot] = First ? words[Word] : (slots[Slot] & ~mask) | (shifted(words[Word], To - From) & mask);
  }
};

// Each hexadecimal digit of `Places` is the bit at which a slot's codes then lie. Other bits are left as they are.
template <int Bits, u32 Places, class... Runs>
struct SliceCodes {
  static constexpr int bits = Bits;
  u32 at[slice_slots];

  static QG_CONST int place(int slot) { return Places >> 4 * slot & 15; }
  QG_FN SliceCodes(const u32* words) { (Runs::add(at, words), ...); }
};

template <int StreamNumber, int Position, int Width, int Columns, int Count, int Rows>
struct HeldField {
  template <class Fields>
  static QG_FN u32 get(const Fields& fields, int row, int column) {
    const int position = Position + (row % Rows * Count + column / Columns) * Width;
    return StreamNumber == 1 ? fields.of_lane.get(position, Width) : StreamNumber == 2 ? fields.of_quad.get(position, Width) : fields.of_warp.get(position, Width);
  }
};

// Only the row's scale reads it, which was found beforehand.
struct AbsentField {
  template <class Fields> static QG_FN u32 get(const Fields&, int, int) { return 0; }
};

struct Terms { float scale, offset, shift, choice; };

template <class Layout>
struct ChunkFields {
  typename Layout::OfLane::Held of_lane;
  typename Layout::OfQuad::Held of_quad;
  typename Layout::OfWarp::Held of_warp;

  struct Reader {
    typename Layout::OfLane of_lane;
    typename Layout::OfQuad of_quad;
    typename Layout::OfWarp of_warp;

    QG_FN Reader(u32 chunk, u32 lane) : of_lane(chunk, lane), of_quad(chunk, lane), of_warp(chunk, lane) {}
    QG_FN ChunkFields load(const u8* chunks) const { return {of_lane.load(chunks), of_quad.load(chunks), of_warp.load(chunks)}; }
  };

  // What the scheme's generated code takes.
  template <bool Prepares>
  struct Context {
    const ChunkFields& fields;
    int row, column;

    template <int F> QG_FN auto field() const { return one(At<F, typename Layout::Fields>::get(fields, row, column)); }
    template <class Table> QG_FN void prepare() const { if constexpr (Prepares) Table::prepare(); }
    template <class... T> QG_FN Terms terms(const T&... each) const { return first_four(each(0)...); }
    static QG_FN Terms first_four(float scale, float offset, float shift, float choice, float) { return {scale, offset, shift, choice}; }
  };

  // Of one of the thread's two rows. Where lanes share out the groups, the column counts from this lane's first.
  QG_FN Terms terms(int row, int column) const { return Layout::Scheme::terms(Context<false>{*this, row, column}); }

  // Fills the tables of the fields' formats. All of a block's threads call it.
  static QG_FN void prepare() { Layout::Scheme::terms(Context<true>{{}, 0, 0}); }
};

// What repacking found of a row: the factor of its sums, and that no group's scale is beyond 2^exponent.
struct RowScale { float factor; int exponent; };

}  // namespace qg
