// The skeleton: every kernel moves one tile from a source to a sink. Schemes plug in at either end.

namespace qg {

// A quantized tensor as the source. Its values are rounded to `Format`, as storing them would.
template <class Scheme, class Storage, class Format>
struct Decoded {
  template <class Tile>
  struct Context {
    const Tile& tile;

    QG_FN auto codes() const { return Storage::load_codes(tile); }
    template <int F> QG_FN auto field() const { return Storage::template load_field<F>(tile); }
  };

  template <class Tile> static QG_FN void prefetch(const Tile&) {}

  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    return round<Format>(Scheme::dequantize(Context<Tile>{tile}), -infinity(), infinity());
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

    template <class... Value>
    QG_FN void store(const Value&... codes_then_fields) const { Storage::store(tile, codes_then_fields...); }
  };

  template <class Tile, class Value>
  static QG_FN void store(const Tile& tile, const Value& x) { Scheme::quantize(Context<Tile>{tile}, x); }
};

template <class Plan>
QG_FN void run(const Arguments<Plan::operands>& arguments) {
  const Tile<Plan> tile(arguments);
  // After another of the op's own kernels the source is known to be ready, and loading can start at once.
  const bool ready = Plan::reads_ahead && (Plan::follows_pass || arguments.keys_meet);
  if (!ready) Plan::Source::prefetch(tile), hw::follow_stream();
  const auto x = Plan::Source::load(tile);
  if (ready) hw::follow_stream();
  Plan::Sink::store(tile, x);
}

}  // namespace qg
