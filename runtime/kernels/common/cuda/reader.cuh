// The tile reader: a quantized tensor's values, as its scheme's generated code decodes them.

#pragma once

#include "codebook.cuh"
#include "storage.cuh"
#include "values.cuh"

namespace qg {

template <class Tile, class Value>
QG_FN auto zero_unless_read(const Tile& tile, const Value& x) {
  if constexpr (!Tile::Routing::masks_input) return x;
  else return tabulate<Tile::unroll, Value::width>([&](int u, int v) { return tile.reads(u) ? x(u, v) : 0.0f; });
}

// Its values are rounded to `Format`, as storing them would.
template <class Scheme, class Storage, class Format>
struct Decoded {
  using Arithmetic = Scheme;

  template <class Tile>
  struct Context {
    const Tile& tile;

    QG_FN auto codes() const { return Storage::load_codes(tile); }
    template <int F> QG_FN auto field() const { return Storage::template load_field<F>(tile); }
    template <int F> QG_FN auto codebook() const { return field<F>(); }
    template <int Rows, int Columns> QG_FN auto index() const { return tile.template index<Rows, Columns>(); }
    template <class Table> QG_FN void prepare() const { Table::prepare(); }
  };

  template <class Tile> static QG_FN void prefetch(const Tile&) {}

  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    return zero_unless_read(tile, round<Format>(Scheme::dequantize(Context<Tile>{tile}), -infinity(), infinity()));
  }
};

}  // namespace qg
