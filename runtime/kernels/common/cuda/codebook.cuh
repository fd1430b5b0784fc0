// Codebooks: tables that a tensor or each row has in memory.

#pragma once

#include "cells.cuh"

namespace qg {

template <int Chunks>
struct Codebook {
  const u8* first[Chunks];
  u64 stride;

  template <class Format>
  QG_FN float at(int u, u32 code) const {
    return Format::decode(reinterpret_cast<const Unit<Format::bits / 8>*>(first[Chunks > 1 ? u : 0] + code * stride)->at[0]);
  }
};

// As a field or as what the caller passed. The host copies the one into the other.
template <class Array>
struct Entries {
  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    using L = typename Array::Level;
    Codebook<Tile::template chunks<L>> book{{}, tile.template column_stride<Array::number>()};
    QG_UNROLL for (int u = 0; u < Tile::template chunks<L>; ++u) {
      const auto cell = tile.template cell<L>(u);
      book.first[u] = Array::address(tile, u, {tile.template exists<L>(cell) ? cell.row : 0, 0});
    }
    return book;
  }

  template <class... Anything> static QG_FN void store(const Anything&...) {}
};

template <class Format, int Chunks, class Codes>
QG_FN auto entry(const Codebook<Chunks>& book, const Codes& codes) {
  return tabulate<larger(Chunks, Codes::chunks), Codes::width>([&](int u, int v) { return book.template at<Format>(u, codes(u, v)); });
}

// Clamping first keeps a huge value from being equally far from all.
template <class Format, int Size, int Chunks, class Values>
QG_FN auto nearest(const Codebook<Chunks>& book, const Values& values) {
  constexpr int U = larger(Chunks, Values::chunks), W = Values::width;
  Many<u32, U, W> codes = {};
  QG_UNROLL for (int u = 0; u < U; ++u) {
    float low = infinity(), high = -infinity(), held[W], least[W];
    for (u32 code = 0; code < Size; ++code) low = fminf(low, book.template at<Format>(u, code)), high = fmaxf(high, book.template at<Format>(u, code));
    QG_UNROLL for (int v = 0; v < W; ++v) held[v] = fminf(fmaxf(nan_to_zero<Operand::any>(values(u, v)), low), high), least[v] = infinity();
    for (u32 code = 0; code < Size; ++code) {
      const float value = book.template at<Format>(u, code);
      QG_UNROLL for (int v = 0; v < W; ++v) {
        if (const float distance = fabsf(__fsub_rn(held[v], value)); distance < least[v]) least[v] = distance, codes.at[u][v] = code;
      }
    }
  }
  return codes;
}

}  // namespace qg
