// Stands in for ampere.cuh and hopper.cuh. Copies and products happen at once, so it cannot show a missing fence.


extern "C" {
extern Dim gridDim;
extern unsigned current, progress, cluster_threads;
}

namespace qg::hopper {

inline void pause() { __syncthreads(); }  // the machine's own only lets the other threads run
inline u32 rank() { return current / blockDim.x; }

struct Meeting {
  u32 waiting, round;

  void of(u32 count, bool waits = true) {
    const u32 mine = round;
    if (++progress, ++waiting == count) waiting = 0, ++round;
    while (waits && round == mine) pause();
  }
};

struct Block {
  alignas(1024) u8 memory[SHARED_BYTES];
  Meeting all, first, turns[4], warps[32];
  u32 exchanged[1024][6];
};

static Block blocks[8];
static Meeting cluster;

inline void sync_warp() { blocks[rank()].warps[threadIdx.x / 32].of(32); }
template <int Threads> void sync_first() { blocks[rank()].first.of(Threads); }
inline void await_turn(u32 group) { blocks[rank()].turns[group].of(256); }
inline void give_turn(u32 group) { blocks[rank()].turns[group].of(256, false); }
template <bool Publishes = false> void sync_cluster() { cluster.of(cluster_threads); }

template <class T>
T shuffle(T value, u32 lane) {
  blocks[rank()].exchanged[threadIdx.x][0] = __builtin_bit_cast(u32, value);
  sync_warp();
  value = __builtin_bit_cast(T, blocks[rank()].exchanged[threadIdx.x / 32 * 32 + lane][0]);
  sync_warp();
  return value;
}

inline u32 transposed(u32 pair) {
  const u32 lane = threadIdx.x % 32, holder = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;
  const u32 low = shuffle(pair, holder), high = shuffle(pair, holder + 4);
  return (low >> shift & 0xffff) | (high >> shift) << 16;
}

inline void store_matrices(void* row, const u32 (&pairs)[4]) {
  auto* warp = blocks[rank()].exchanged + threadIdx.x / 32 * 32;
  __builtin_memcpy(warp[threadIdx.x % 32], pairs, 16), sync_warp();
  for (u32 i = 0; i < 4; ++i) static_cast<u32*>(row)[i] = warp[threadIdx.x % 8 * 4 + i][threadIdx.x % 32 / 8];
  sync_warp();
}

template <bool Transposed = false>
void load_matrices(u32 (&words)[4], const void* row) {
  auto* warp = blocks[rank()].exchanged + threadIdx.x / 32 * 32;
  __builtin_memcpy(warp[threadIdx.x % 32], row, 16), sync_warp();
  for (u32 i = 0; i < 4; ++i) words[i] = warp[8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4];
  sync_warp();
  for (u32 i = 0; i < 4 * Transposed; ++i) words[i] = transposed(words[i]);
}

inline u32 dot_of_bytes(u32 a, u32 b, u32 sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xff) * (b >> i & 0xff);
  return sum;
}

inline void multiply_bytes(u32 (&sums)[4], u32 upper, u32 lower, u32 right) {
  auto* warp = blocks[rank()].exchanged + threadIdx.x / 32 * 32;
  const u32 lane = threadIdx.x % 32;
  warp[lane][0] = upper, warp[lane][1] = lower, warp[lane][2] = right, sync_warp();
  for (u32 i = 0; i < 4; ++i) {
    for (u32 t = 0; t < 4; ++t) sums[i] = dot_of_bytes(warp[lane / 4 * 4 + t][i / 2], warp[(lane % 4 * 2 + i % 2) * 4 + t][2], sums[i]);
  }
  sync_warp();
}

inline u32 kept(u32 value) { return value; }
inline u32 from_quad(u32 value, u32 lane) { return shuffle(value, threadIdx.x % 32 / 4 * 4 + lane); }

inline u32 distances(u32 a, u32 b) {
  u32 found = 0;
  for (int i = 0; i < 32; i += 8) found |= __builtin_abs(int(a >> i & 0xff) - int(b >> i & 0xff)) << i;
  return found;
}

inline u32 dot_of_halves(u32 halves, u32 bytes, bool high, u32 sum) {
  return sum + (halves & 0xffff) * (bytes >> 16 * high & 0xff) + (halves >> 16) * (bytes >> (16 * high + 8) & 0xff);
}

inline bool any(bool holds) {
  u32 found = holds;
  for (u32 bit = 1; bit < 32; bit *= 2) found |= shuffle(found, threadIdx.x % 32 ^ bit);
  return found;
}

inline bool is_elected() { return threadIdx.x % 32 == 0; }

#define __syncthreads() hopper::blocks[hopper::rank()].all.of(blockDim.x)
#define __syncwarp hopper::sync_warp
#define __shfl_sync(mask, value, lane) hopper::shuffle(value, lane)
#define __dp4a hopper::dot_of_bytes

inline u8* shared_memory() { return blocks[rank()].memory; }
inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_memory(); }
inline u8* shared_pointer(u32 address) { return shared_memory() + address; }
inline Unit<16> load_from(u32 block, const void* pointer) { return *reinterpret_cast<Unit<16>*>(&blocks[block].memory[shared_address(pointer)]); }
inline u32 twice(u32 pair, bool high) { return (pair >> 16 * high & 0xffff) * 0x10001; }
template <int Count> void give_up_registers() {}
template <int Count> void take_registers() {}

struct Barrier {
  u32 address;

  struct State { int bytes; u32 arrivals : 15, pending : 15, parity : 1; };

  State& in(u32 block) const { return reinterpret_cast<State&>(blocks[block].memory[address]); }
  void initialize(u32 arrivals) const { in(rank()) = {0, arrivals, arrivals, 0}; }
  void wait(u32 parity) const { while (in(rank()).parity == parity) pause(); }
  void poll(u32 parity) const { wait(parity); }
  void arrive_expecting(u32 bytes) const { count(rank(), 1, bytes); }
  void arrive() const { count(rank(), 1, 0); }
  void arrive_after_vectors() const { arrive(); }
  void arrive_in(u32 block) const { count(block, 1, 0); }

  void count(u32 block, int arrivals, int bytes) const {
    State& state = in(block);
    ++progress, state.pending -= arrivals, state.bytes += bytes;
    if (!state.pending && !state.bytes) state.pending = state.arrivals, state.parity ^= 1;
  }
};

struct alignas(64) TensorMap { const u8* start; u64 rows, columns, pitch, box_rows, box_columns, unused[10]; };

inline u32 swizzled(u32 address, u32 width) { return address ^ (address / 128 % (width / 16)) * 16; }

inline void copy_to(u32 block, const TensorMap& map, u32 column, u32 row, u32 to, Barrier done) {
  for (u32 i = 0; i < map.box_rows * map.box_columns; ++i) {
    const u64 y = row + i / map.box_columns, x = column + i % map.box_columns;
    blocks[block].memory[swizzled(to + i, map.box_columns)] = y < map.rows && x < map.columns ? map.start[y * map.pitch + x] : 0;
  }
  done.count(block, 0, -int(map.box_rows * map.box_columns));
}

inline void prefetch(const TensorMap&, u32 = 0, u32 = 0) {}
template <class... T> void copy(const T&... what) { copy_to(rank(), what...); }
template <class... T> void copy_once(const T&... what) { copy(what...); }
template <class... T> void copy_to_both(const T&... what) { copy_to(0, what...), copy_to(1, what...); }

template <int Line = 256>
void copy_vector(const u8* from, u32 to, u32 size) {
  Unit<16> vector{};
  __builtin_memcpy(&vector, &reinterpret_cast<const Unit<16>*>(from)->at, size);
  reinterpret_cast<Unit<16>&>(blocks[rank()].memory[to]) = vector;
}

inline void copy_bytes(const u8* from, u32 size, u32 to, Barrier done, bool) {
  for (u32 i = 0; i < size; i += 16) copy_vector(from + i, to + i, 16);
  done.count(rank(), 0, -int(size));
}

inline void prefetch_bytes(const u8*, u32) {}
inline void await_vectors() {}
inline void commit_vectors() {}
template <int Pending> void await_vector_groups() {}
inline void fence_vectors() {}
inline u64 descriptor(u32 start, u32 vectors) { return start / 16 + vectors; }
inline void begin_products() {}
inline void commit_products() {}
template <int Pending = 0> void await_products() { sync_warp(); }
template <class T> void pin(T&) {}

struct Left { u64 descriptor; u32 pairs[4]; };

// The value of each bit pattern of the format that PTX names so.
struct Numbers {
  float of[1 << 16];

  const float* named(const char* name) {
    const int exponent = *name == 'e' ? name[1] - '0' : *name == 'b' ? 8 : 5, mantissa = *name == 'e' ? 7 - exponent : 15 - exponent;
    if (!of[1]) for (u32 i = 0; i < 1 << 16; ++i) of[i] = *name == 's' ? (signed char)(i) : widen_float(i, exponent, mantissa);
    return of;
  }
};

template <class Item, bool InRegisters, class Sum, int Count>
__attribute__((optimize("O3"), no_sanitize("alignment", "bounds")))
void multiply(Sum (&d)[Count], const Left& a, u64 b, bool accumulate, const char* types) {
  static Numbers left_numbers, right_numbers;
  const float *x = left_numbers.named(types), *y = right_numbers.named(__builtin_strchr(types, '.') + 1);
  Block& block = blocks[rank()];
  const auto line = [&](u64 start, u32 row, u32 half) { return block.memory + swizzled(16 * start + 128 * row + 16 * half, 128); };
  Item left[2][2][16 / sizeof(Item)];
  if constexpr (InRegisters) __builtin_memcpy(block.exchanged[threadIdx.x], a.pairs, 16), sync_warp();
  for (u32 i = 0; i < 4; ++i) {
    if constexpr (!InRegisters) __builtin_memcpy(left[i % 2][i / 2], line(a.descriptor, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8, i / 2), 16);
    else for (u32 t = 0; t < 4; ++t) __builtin_memcpy(&left[i % 2][i / 2][4 / sizeof(Item) * t], &block.exchanged[threadIdx.x / 4 * 4 + t][i], 4);
  }
  if constexpr (InRegisters) sync_warp();
  for (u32 i = 0; i < Count; ++i) {
    float sum = 0;
    for (u32 half = 0; half < 2; ++half) {
      const Item* right = reinterpret_cast<const Item*>(line(b, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, half));
      for (u32 k = 0; k < 16 / sizeof(Item); ++k) sum += x[left[i / 2 % 2][half][k]] * y[right[k]];
    }
    d[i] = (accumulate ? d[i] : 0) + Sum(sum);
  }
}

template <class Name, class Item, class Sum>  // each name has its own tables
__attribute__((optimize("O3"), no_sanitize("alignment", "bounds")))
void multiply_in_warp(Sum* d, const u32 (&a)[4], u32 low, u32 high, const char* types) {
  static Numbers left_numbers, right_numbers;
  const float *x = left_numbers.named(types), *y = right_numbers.named(__builtin_strchr(types, '.') + 1);
  auto* warp = blocks[rank()].exchanged + threadIdx.x / 32 * 32;
  const u32 lane = threadIdx.x % 32;
  __builtin_memcpy(warp[lane], a, 16), warp[lane][4] = low, warp[lane][5] = high, sync_warp();
  for (u32 i = 0; i < 4; ++i) {
    float sum = 0;
    for (u32 word = 0; word < 8; ++word) {
      const Item* left = reinterpret_cast<const Item*>(&warp[lane / 4 * 4 + word % 4][word / 4 * 2 + i / 2]);
      const Item* right = reinterpret_cast<const Item*>(&warp[(lane % 4 * 2 + i % 2) * 4 + word % 4][4 + word / 4]);
      for (u32 k = 0; k < 4 / sizeof(Item); ++k) sum += x[left[k]] * y[right[k]];
    }
    d[i] += Sum(sum);
  }
  sync_warp();
}

#define QG_MMA(Name, N, Number, Item, InRegisters, types)                                                          \
  struct Name {                                                                                                    \
    using Sum = Number;                                                                                            \
    static constexpr int width = N;                                                                                \
    static void run(Sum (&d)[N / 2], hopper::Left a, u64 b, u32 more) { hopper::multiply<Item, InRegisters>(d, a, b, more, types); } \
  };

#define QG_WARP_MMA(Name, Number, Item, types)                                                                     \
  struct Name {                                                                                                    \
    using Sum = Number;                                                                                            \
    static void run(Sum* d, const u32 (&a)[4], u32 low, u32 high) { hopper::multiply_in_warp<Name, Item>(d, a, low, high, types); } \
  };

#define QG_FLOAT_MMA(Name, N, types) QG_MMA(Name, N, float, u8, false, types)
#define QG_INTEGER_MMA(Name, N, types) QG_MMA(Name, N, int, u8, false, types)
#define QG_REGISTER_MMA(Name, N, types) QG_MMA(Name, N, float, u16, true, types)
#define QG_FLOAT_REGISTER_MMA(Name, N, types) QG_MMA(Name, N, float, u8, true, types)
#define QG_INTEGER_REGISTER_MMA(Name, N, types) QG_MMA(Name, N, int, u8, true, types)
#define QG_HALF_WARP_MMA(Name, types) QG_WARP_MMA(Name, float, u16, types)
#define QG_FLOAT_WARP_MMA(Name, types) QG_WARP_MMA(Name, float, u8, types)
#define QG_INTEGER_WARP_MMA(Name, types) QG_WARP_MMA(Name, int, u8, types)

}  // namespace qg::hopper

namespace qg { namespace ampere = hopper; }
