// The skeleton: every kernel moves one tile from a source to a sink. Schemes plug in at either end,
// and producers at the source.

namespace qg {

template <class Tile, class Value>
QG_FN auto zero_unless_read(const Tile& tile, const Value& x) {
  if constexpr (!Tile::Routing::masks_source) return x;
  else return tabulate<Tile::unroll, Value::width>([&](int u, int v) { return tile.reads(u) ? x(u, v) : 0.0f; });
}

// A producer as the source. `Format` is its input's dtype, and `Residual` takes what it writes back.
template <class Producer, class Format, class Inputs, class Statistics, class Residual>
struct Produced {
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

// A quantized tensor as the source. Its values are rounded to `Format`, as storing them would.
template <class Scheme, class Storage, class Format>
struct Decoded {
  using Arithmetic = Scheme;

  template <class Tile>
  struct Context {
    const Tile& tile;

    QG_FN auto codes() const { return Storage::load_codes(tile); }
    template <int F> QG_FN auto field() const { return Storage::template load_field<F>(tile); }
    template <class Table> QG_FN void prepare() const { Table::prepare(); }
  };

  template <class Tile> static QG_FN void prefetch(const Tile&) {}

  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    return zero_unless_read(tile, round<Format>(Scheme::dequantize(Context<Tile>{tile}), -infinity(), infinity()));
  }
};

// A quantized tensor as the sink. `Format` is the dtype that the values came in.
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

    template <class... Value>
    QG_FN void store(const Value&... codes_then_fields) const { Storage::store(tile, codes_then_fields...); }
  };

  template <class Tile, class Value>
  static QG_FN void store(const Tile& tile, const Value& x) { Scheme::quantize(Context<Tile>{tile}, x); }
};

template <class Plan>
QG_FN void run(const Argument* operands, const Sizes<Plan::operands>& sizes, u32 index) {
  using Routing = typename Plan::Routing;
  Tile<Plan> tile(operands, sizes, index);
  // After another of the op's own kernels the source is known to be ready, and loading can start at once.
  const bool ready = Plan::reads_ahead && (Plan::follows_pass || sizes.keys_meet);
  if (!ready) {
    if (!Routing::masks_source && tile.is_early()) Plan::Source::prefetch(tile);
    hw::follow_stream();
  }
  if (Routing::skips_tiles && tile.first_row > 0 && !Routing::of(tile, tile.first_row).live) return;
  tile.find_routes();
  const auto x = Plan::Source::load(tile);
  if (ready) hw::follow_stream();
  Plan::Sink::store(tile, x);
}

}  // namespace qg
