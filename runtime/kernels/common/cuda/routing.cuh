// Where a row's data lies, when that is decided on the device. A row that is not live reads as zero if the
// routing masks the input, and is not written if it masks the output.

#pragma once

#include "many.cuh"

namespace qg {

struct Route { bool live; u32 block, offset; };

// A tensor of integers, as [matrices, columns].
template <int I, class Integer>
struct Indices {
  template <class Tile>
  static QG_FN i64 at(const Tile& tile, u32 matrix, u32 column = 0) {
    const auto& strides = tile.sizes.strides[I];
    return *reinterpret_cast<const Integer*>(tile.arrays[I].pointer + matrix * strides.matrix + column * strides.column);
  }
};

struct Direct {
  static constexpr bool masks_input = false, masks_output = false, skips_tiles = false, is_paged = false;
  static constexpr int members = 0;
  static constexpr u32 routed = 0;  // a bit for each operand that lies in a cache or in a list

  template <class Tile, class Index>
  static QG_FN Route of(const Tile&, Index) { return {true}; }
};

template <class Counts, bool SkipsTiles>
struct ValidRows : Direct {
  static constexpr bool masks_input = true, masks_output = true, skips_tiles = SkipsTiles;

  // A full matrix keeps its layout's rows of padding.
  template <class Tile, class Index>
  static QG_FN Route of(const Tile& tile, Index row) {
    const i64 count = Counts::at(tile, tile.matrix);
    return {i64(row) < count || i64(tile.rows) <= count};
  }
};

// With a paged cache, a tile's rows count each token's heads in turn.
template <u32 Routed, class Mapping>
struct Slots : Direct {
  static constexpr bool masks_output = true, is_paged = true;
  static constexpr u32 routed = Routed;

  template <class Tile, class Index>
  static QG_FN Route of(const Tile& tile, Index row) {
    const auto& pages = tile.sizes.pages;
    const u64 slot = row < tile.rows ? Mapping::at(tile, pages.heads.quotient(row)) : -1;
    if (i64(slot) >= pages.blocks * pages.block_size.value) hw::fail("slot_mapping has a slot past the cache's end");
    u32 block = slot;
    const u32 offset = pages.block_size.take_remainder(block);
    return {i64(slot) >= 0, block, offset};
  }
};

struct WholeSequences {
  template <class Tile>
  static QG_FN i64 at(const Tile& tile, u32) { return tile.sizes.pages.length.value; }
};

// A row that is not live leads to block 0, so that it can be loaded like any other.
template <u32 Routed, class Table, class Lengths = WholeSequences>
struct BlockTable : Direct {
  static constexpr bool masks_input = true, is_paged = true;
  static constexpr u32 routed = Routed;

  template <class Tile, class Index>
  static QG_FN Route of(const Tile& tile, Index row) {
    const auto& pages = tile.sizes.pages;
    u32 sequence = pages.heads.quotient(row < tile.rows ? row : 0);
    const u32 position = pages.length.take_remainder(sequence);
    u32 page = position;
    const u32 offset = pages.block_size.take_remainder(page);
    const u64 block = Table::at(tile, sequence, page);
    const bool live = (position < Lengths::at(tile, sequence)) & (block < pages.blocks);
    return {live, live ? u32(block) : 0, offset};
  }
};

// Each of the first `Listed` arrays has a pointer for every member, after the arrays themselves.
template <int Listed, int Capacity>
struct Members : Direct {
  static constexpr int members = Capacity;
  static constexpr u32 routed = ones(Listed);
};

}  // namespace qg
