// Each task is one row of the weights, which it decodes a tile at a time.

#pragma once

#include "kernels/common/cpu/storage.hpp"

namespace qg {

constexpr int most_rows = 8, step = 4 * lanes;

template <int Count>
struct ProductArguments {
  Queue queue;
  const float* x;  // rows of an even number of steps, padded with zeros
  float* out;
  i64 rows, pitch;  // of x, or of the result where there is no x
  i64 first_row, height, width, room, columns;  // of the weights
  i64 first_x, x_height;  // of activations that are read as they are stored
  Memory arrays[Count];
};

template <int Count, class Body>
QG_FN void each_tile(const ProductArguments<Count>& call, Scratch& scratch, i64 row, Body body) {
  for (i64 column = 0; column < call.width; column += call.columns) {
    const Borrowing borrowing{&scratch};
    body(Tile{call.arrays, &scratch, call.height, call.width, call.room, row / call.height, row % call.height, column, 1, smaller(call.columns, call.width - column)});
  }
}

template <int Count>
QG_FN void finish(const ProductArguments<Count>& call, i64 row, const Floats* sums) {
  for (i64 i = 0; i < call.rows; ++i) {
    float total = 0.0f;
    for (int lane = 0; lane < lanes; ++lane) total += sums[i][lane];
    call.out[i * call.queue.count + row] = total;
  }
}

// What makes a code's value a weight. `Shifts` is false where values are only scaled.
template <class Stored, class Group, bool Shifts>
struct Terms : Stored::Reader {
  using Stored::Reader::Reader;
  const Array<float, Group> scales = Tile::array<float, Group>(), shifts = Tile::array<float, Group>();

  template <class Scale, class Offset, class Shift, class Choice, class RowScale>
  QG_FN void store(const Scale& scale, const Offset& offset, const Shift& shift, const Choice&, const RowScale& row_scale) const {
    Tile::each<Group>([=, scales = scales, shifts = shifts](auto at) QG_LAMBDA {
      scales.set(at, scale[at] * row_scale[at]);
      if (Shifts) shifts.set(at, (shift[at] - offset[at] * scale[at]) * row_scale[at]);
    });
  }
};

template <int Count, class Weights>
struct Slab {
  using Arguments = ProductArguments<Count>;

  static void run(Arguments& call) {
    call.queue.work([&](Scratch& scratch) {
      return [&](i64 row) {
        each_tile(call, scratch, call.first_row + row, [&](const Tile& line) QG_LAMBDA {
          float* values = line.array<float, Element>().data;
          Weights::load(line, values);
          __builtin_memcpy(call.out + row * call.pitch + line.first_column, values, 4 * line.columns);
        });
      };
    });
  }
};

template <int Count, class Weights>
struct FloatDots {
  using Arguments = ProductArguments<Count>;

  static void run(Arguments& call) {
    call.queue.work([&](Scratch& scratch) {
      return [&](i64 row) {
        Floats sums[most_rows] = {};
        each_tile(call, scratch, call.first_row + row, [&](const Tile& line) QG_LAMBDA {
          float* w = line.array<float, Element>().data;
          Weights::load(line, w);
          __builtin_memset(w + line.columns, 0, 4 * step);
          for (i64 i = 0; i < call.rows; ++i) {
            const float* x = call.x + i * call.pitch + line.first_column;
            Floats own[4] = {};
            for (i64 k = 0; k < line.columns; k += step) {
#pragma GCC unroll 4
              for (int j = 0; j < 4; ++j) own[j] = multiply_add(load(w + k + j * lanes), load(x + k + j * lanes), own[j]);
            }
            sums[i] += (own[0] + own[1]) + (own[2] + own[3]);
          }
        });
        finish(call, row, sums);
      };
    });
  }
};

}  // namespace qg
