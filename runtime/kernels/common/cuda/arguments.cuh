// What a launch tells a tile reader. The host fills these structs by the names of their members.

#pragma once

#include "hardware.cuh"

namespace qg {

// Division by a number known only at launch, for numerators below 2^31.
struct Divisor {
  u32 value, multiplier, shift;

  QG_FN u32 quotient(u32 n) const { return u64(n) * multiplier >> shift; }

  QG_FN u32 take_remainder(u32& n) const {
    const u32 whole = quotient(n), remainder = n - whole * value;
    n = whole;
    return remainder;
  }
};

union Argument { u8* pointer; float number; };

// In bytes, and 0 for the matrices of a level that spans them.
struct Strides { u64 matrix, row, column, outer; };

struct Pages { Divisor heads, block_size, length; u32 blocks; };

template <int Count>
struct Sizes {
  Strides strides[Count];
  u64 rows, columns;
  Divisor tiles_across, tiles_down;
  u32 tiles, resident;  // all of them, and how many the GPU holds at once
  u32 rows_ahead;  // of a tile, those that it fetches into the L2 cache
  u32 keys_meet;  // several patches may share a key, which then starts as zero
  Divisor matrices;
  Pages pages;
  u32 share;  // of a launch's blocks, over 2^32, where two problems share one
};

template <int Count, int Pointers>
struct TileArguments {
  Argument arrays[Pointers];
  Sizes<Count> sizes;
};

}  // namespace qg
