// A tile is a rectangle of one matrix. Each of its values is an array, small enough for the nearest cache,
// with an item for each cell of its level.

#pragma once

#include "formats.hpp"

namespace qg {

constexpr int all = 0;

template <int Matrices, int Rows, int Columns>
struct Level { static constexpr int matrices = Matrices, rows = Rows, columns = Columns; };

using Element = Level<1, 1, 1>;

// A vector of neighbouring cells.
template <class L> struct At { i64 row, column; };

template <class T, class L>
struct Array {
  T* data;
  i64 pitch;

  QG_FN T* row(i64 number) const { return data + number * pitch; }
  template <class Fine> QG_FN T* row(At<Fine> at) const { return row(L::rows == all ? 0 : u64(at.row) * Fine::rows / (L::rows + !L::rows)); }
  template <class V> QG_FN void set(At<L> at, V v) const { store(row(at.row) + at.column, v); }

  // A coarser value is repeated for the cells within its own.
  template <class Fine>
  QG_FN auto operator[](At<Fine> at) const {
    const T* own = row(at);
    using V = decltype(load(own));
    constexpr int each = L::columns / (Fine::columns + !Fine::columns);
    if constexpr (each == 1) return load(own + at.column);
    else if constexpr (each % lanes == 0) return own[each ? u64(at.column) / (each + !each) : 0] - V{};
    else if constexpr (lanes % each == 0) {
#define QG_CELL(i) i / each
      return QG_SHUFFLE(load(own + u64(at.column) / each), V{}, QG_CELL);
    } else return gather(own + at.column / each, (iota() + int(at.column % each)) / each);
  }
};

template <class T> QG_FN void swap(T& a, T& b) { const T held = a; a = b, b = held; }

// One tensor. Its strides count bytes, and `offsets` may say where each matrix starts.
struct Memory {
  char* pointer;
  const i64* offsets;
  i64 matrix, row, column;

  QG_FN char* start(i64 number) const { return pointer + (offsets ? offsets[number] : number * matrix); }
};

// A thread's arrays. Every tile asks for the same ones in the same order.
struct Scratch {
  struct Block {
    Block* next = nullptr;
    char* memory = nullptr;
    i64 size = 0;

    ~Block() { delete next; delete[] memory; }
  } first, *last = &first;

  QG_APART void grow(i64 size) {
    char* larger = new char[size + 63]();
    delete[] last->memory;
    last->memory = larger, last->size = size;
    if (!last->next) last->next = new Block;
  }

  QG_FN void* take(i64 size) {
    if (last->size < size) grow(size);
    char* found = last->memory;
    last = last->next;
    return found + -u64(found) % 64;
  }
};

// What is taken while one lives is given back.
struct Borrowing {
  Scratch* scratch;
  Scratch::Block* mark = scratch->last;

  ~Borrowing() { scratch->last = mark; }
};

struct Tile {
  const Memory* arrays;
  Scratch* scratch;
  i64 height, width, room;  // those of the matrix, and the columns that an array has room for
  i64 matrix, first_row, first_column, rows, columns;

  template <class L> QG_FN i64 down() const { return L::rows == all ? 1 : ceil_div(rows, L::rows); }
  template <class L> QG_FN i64 across() const { return L::columns == all ? 1 : ceil_div(columns, L::columns); }
  template <class L> QG_FN i64 pitch() const { return (L::columns == all ? 0 : room / L::columns & -lanes) + 8 * lanes; }

  template <class T, class L>
  QG_FN Array<T, L> array() const { return {static_cast<T*>(scratch->take(sizeof(T) * down<L>() * pitch<L>())), pitch<L>()}; }

  template <class L, class Body>
  QG_FN void each(Body body) const {
    const i64 count = across<L>();
    for (i64 row = 0, end = down<L>(); row < end; ++row) {
      for (i64 column = 0; column < count; column += lanes) body(At<L>{row, column});
    }
  }

  QG_FN Tile line(i64 row) const {
    Tile found = *this;
    found.first_row += row, found.rows = 1;
    return found;
  }

  template <int Rows, int Columns>
  QG_FN Floats index(At<Element> at) const { return to_floats((iota() + int((first_column + at.column) % Columns)) % Columns) + float((first_row + at.row) % Rows * Columns); }

  template <class... Numbers> static constexpr bool needs(Numbers...) { return true; }
};

// Threads take the next few tasks until there are none, so one that has lost its CPU holds up no other.
struct Queue {
  i64 count, few, next, failed;

  template <class Begin>
  QG_FN void work(Begin begin) {
    const ExactArithmetic exact;
    try {
      Scratch scratch;
      const auto task = begin(scratch);
      for (i64 first; (first = __atomic_fetch_add(&next, few, __ATOMIC_RELAXED)) < count;) {
        for (i64 i = first, end = smaller(first + few, count); i < end; ++i) {
          const Borrowing borrowing{&scratch};
          task(i);
        }
      }
    } catch (...) {
      __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
    }
  }
};

}  // namespace qg
