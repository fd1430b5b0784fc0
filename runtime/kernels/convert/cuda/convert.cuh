// The kernel template: each block moves one tile from an input to an output. Schemes plug in at either end,
// and producers at the input.

#pragma once

#include "kernels/common/cuda/reader.cuh"
#include "noise.cuh"
#include "producing.cuh"
#include "rotation.cuh"

namespace qg {

// A producer as the input. `Format` is its input's dtype, and `Residual` takes what it writes back.
template <class Producer, class Format, class Inputs, class Statistics, class Residual>
struct Produced {
  using Rows = At<0, Inputs>;

  template <class Tile>
  struct Context {
    const Tile& tile;

    template <int I, class Value>
    QG_FN auto given(const Value& otherwise) const { return At<I, Inputs>::resolve(tile, otherwise); }

    // Negative numbers tell its statistics, and their shared memory, from the scheme's.
    template <int I, class Op, class Value>
    QG_FN auto reduce(const Value& value) const { return At<I, Statistics>::template apply<-1 - I, Op>(tile, value); }

    template <class Table> QG_FN void prepare() const { Table::prepare(); }
    QG_FN auto count() const { return Count{one(float(tile.columns))}; }
    template <class Value> QG_FN auto narrow(const Value& v) const { return qg::narrow<Format>(v); }
    template <class Value> QG_FN void write_back(const Value& v) const { Residual::store(tile, v); }
  };

  template <class Tile, class... Input>
  static QG_FN void prefetch(const Tile& tile, List<Input...>) { (Input::prefetch(tile), ...); }

  template <class Tile> static QG_FN void prefetch(const Tile& tile) { prefetch(tile, Inputs{}); }

  template <class Tile>
  static QG_FN auto load(const Tile& tile) { return zero_unless_read(tile, Producer::produce(Context<Tile>{tile})); }
};

// A quantized tensor as the output. `Format` is the dtype that the values came in.
template <class Scheme, class Storage, class Format, class Given, class Statistics>
struct Encoded {
  template <class Tile>
  struct Context {
    const Tile& tile;

    template <int I, class Value>
    QG_FN auto given(const Value& otherwise) const { return At<I, Given>::resolve(tile, otherwise); }

    template <int I, class Op, class Value>
    QG_FN auto reduce(const Value& value) const { return At<I, Statistics>::template apply<I, Op>(tile, value); }

    template <class Value>
    QG_FN auto round_input(const Value& v) const { return round<Format>(v, -infinity(), infinity()); }

    template <class Table> QG_FN void prepare() const { Table::prepare(); }
    template <int Rows, int Columns> QG_FN auto index() const { return tile.template index<Rows, Columns>(); }
    template <int I, int Stream> QG_FN auto noise() const { return At<I, Given>::template noise<Stream>(tile); }
    template <int I> QG_FN auto codebook() const { return At<I, Given>::load(tile); }

    // What a loop carries has one type, whatever its value varies with.
    template <bool ByColumn, class Value>
    QG_FN auto carried(const Value& value) const { return tabulate<Tile::unroll, ByColumn ? Tile::chunk : 1>(value); }

    template <class... Value>
    QG_FN void store(const Value&... codes_then_fields) const { Storage::store(tile, codes_then_fields...); }
  };

  template <class Tile, class Value>
  static QG_FN void store(const Tile& tile, const Value& x) { Scheme::quantize(Context<Tile>{tile}, x); }
};

template <class Traits>
QG_FN void move_tile(const TileArguments<Traits::arrays, Traits::pointers>& arguments, u32 index) {
  const auto& [arrays, sizes] = arguments;
  using Routing = typename Traits::Routing;
  Tile<Traits> tile(arrays, sizes, index);
  // After another of the op's own kernels the input is known to be ready, and loading can start at once.
  const bool ready = Traits::reads_ahead && (Traits::follows_pass || sizes.keys_meet);
  if (!ready) {
    if (!Routing::masks_input && tile.is_early()) Traits::Input::prefetch(tile);
    hw::follow_stream();
  }
  if (Routing::skips_tiles && tile.first_row > 0 && !Routing::of(tile, tile.first_row).live) return;
  tile.find_routes();
  if constexpr (Traits::prefetches) Traits::Input::Rows::prefetch(tile.ahead());
  const auto x = Traits::Input::load(tile);
  if (ready) hw::follow_stream();
  Traits::Output::store(tile, x);
}

template <int Count, int Pointers>
struct ConvertArguments { TileArguments<Count, Pointers> first; };

template <class Traits>
struct Convert {
  using Arguments = ConvertArguments<Traits::arrays, Traits::pointers>;

  static QG_FN void run(const Arguments& arguments) { move_tile<Traits>(arguments.first, blockIdx.x); }
};

template <int Count, int Pointers, int OtherCount, int OtherPointers>
struct ConvertPairArguments { TileArguments<Count, Pointers> first; TileArguments<OtherCount, OtherPointers> second; };

// The two problems' blocks alternate, as their rows may share a sector.
template <class First, class Second>
struct ConvertPair {
  using Arguments = ConvertPairArguments<First::arrays, First::pointers, Second::arrays, Second::pointers>;

  static QG_FN void run(const Arguments& arguments) {
    const u64 share = u64(blockIdx.x) * arguments.second.sizes.share;
    const u32 others = share >> 32;
    if ((share + arguments.second.sizes.share) >> 32 == others) move_tile<First>(arguments.first, blockIdx.x - others);
    else move_tile<Second>(arguments.second, others);
  }
};

}  // namespace qg
