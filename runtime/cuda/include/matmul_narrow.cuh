// The swapped skeleton's steps for 8-bit codes in both operands, which the tensor cores take as they lie.

namespace qg {

template <class ScalesA, class B, class Product, int Groups, int Stages, bool Promotes>
struct NarrowSteps {
  using A = ScalesA;
  using Sum = typename Product::Sum;
  static constexpr u32 rows = Product::width, columns = 64 * Groups, depth = 128, a_bits = 8, b_bits = 8;
  using StepScales = qg::StepScales<A, B, rows, columns>;
  static constexpr u32 scalers = StepScales::warps;
  using Ring = qg::Ring<Stages, (rows + columns) * depth, 0, StepScales::bytes>;

  A a;
  B b;

  static constexpr bool may_overflow = false;
  static QG_FN void prepare() {}
  template <class Walk> QG_FN void stage(const Ring& ring, const Walk& walk) const { StepScales::stage(ring, walk, a, b); }
  QG_FN float spanning(u32 matrix, u32 column) const { return B::spans ? b.of(matrix).at(column, 0) : 1.0f; }

  static QG_FN void multiply(float (&totals)[rows / 2], Ring& ring, u32 steps) {
    const u32 first_column = __shfl_sync(~0u, threadIdx.x / 128 * 64, 0);
    Sum sums[rows / 2] = {};
    QG_ROLLED for (; steps; --steps, ring.advance()) {
      ring.full().wait(ring.parity);
      start_step<Product>(sums, ring, rows + first_column, 0, !Promotes);
      hopper::await_products(), hopper::pin(sums);
      const auto& scales = *reinterpret_cast<const StepScales*>(ring.scales());
      QG_UNROLL for (u32 i = 0; i < rows / 2 * Promotes; ++i) {
        totals[i] = __fmaf_rn(float(sums[i]), scales.at(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, first_column), totals[i]);
      }
      ring.empty().arrive();
    }
    QG_UNROLL for (u32 i = 0; i < rows / 2 * !Promotes; ++i) totals[i] = float(sums[i]);
  }
};

}  // namespace qg
