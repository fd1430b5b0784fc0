// The instructions since sm80 that the matmul uses: barriers in shared memory, cp.async and mma.sync.

#pragma once

#include "bytes.cuh"

namespace qg::ampere {

// Swizzles count from a multiple of 1024.
QG_FN u8* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

QG_FN u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
QG_FN u8* shared_pointer(u32 address) { return static_cast<u8*>(__cvta_shared_to_generic(address)); }

// The low or the high half of a word, twice. It folds into the instruction that uses it.
QG_FN u32 twice(u32 pair, bool high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
  return pair;
}

// The same value, which the compiler must then keep. It would rather compute it anew at every step of a loop.
QG_FN u32 kept(u32 value) { return __shfl_xor_sync(~0u, value, 0); }

// From one of this lane's four.
QG_FN u32 from_quad(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane, 4); }

QG_FN bool any(bool holds) { return __any_sync(~0u, holds); }

// Of a warp's 8 x 8 half words, where a thread has a pair in row lane / 4 at lane % 4 * 2.
QG_FN u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Of the four bytes of each.
QG_FN u32 distances(u32 a, u32 b) { return __vabsdiffu4(a, b); }

// Adds the two half words of `halves`, times the low or the high two bytes of `bytes`.
QG_FN u32 dot_of_halves(u32 halves, u32 bytes, bool high, u32 sum) { return high ? __dp2a_hi(halves, bytes, sum) : __dp2a_lo(halves, bytes, sum); }

// Four matrices of 8 x 8 half words. Each lane gives the place of row lane % 8 of matrix lane / 8, and gets of each
// the pair in row lane / 4 at lane % 4 * 2.
template <bool Transposed = false>
QG_FN void load_matrices(u32 (&words)[4], const void* row) {
#define QG_LOAD_MATRICES(how)                                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"           \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (Transposed) QG_LOAD_MATRICES(".trans");
  else QG_LOAD_MATRICES("");
}

template <int Threads> QG_FN void sync_first() { asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory"); }

// Warpgroups pass a turn round. One waits for its own, and the one before gives it.
QG_FN void await_turn(u32 group) { asm volatile("bar.sync %0, 256;" ::"r"(2 + group) : "memory"); }
QG_FN void give_turn(u32 group) { asm volatile("bar.arrive %0, 256;" ::"r"(2 + group) : "memory"); }

struct Barrier {
  u32 address;

  QG_FN void initialize(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  QG_FN void poll(u32 parity) const {
    asm volatile("{ .reg .pred done;\nagain: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done nanosleep.u32 32;\n@!done bra again; }"
                 ::"r"(address), "r"(parity) : "memory");
  }

  // This one needs sm90, as do `arrive_expecting` and `arrive_in`.
  QG_FN void wait(u32 parity) const {
    asm volatile("{ .reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again; }" ::"r"(address), "r"(parity) : "memory");
  }

  QG_FN void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  QG_FN void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Once this thread's vectors have been copied.
  QG_FN void arrive_after_vectors() const { asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory"); }

  // At the same barrier of a block of the cluster.
  QG_FN void arrive_in(u32 block) const {
    asm volatile("{ .reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address), "r"(block) : "memory");
  }
};

// So many bytes, and zeros for the rest of sixteen. The L2 cache fetches the `Line` around them.
template <int Line = 256>
QG_FN void copy_vector(const u8* from, u32 to, u32 size) {
  asm volatile("cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size), "n"(Line) : "memory");
}

QG_FN void commit_vectors() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> QG_FN void await_vector_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }
QG_FN void await_vectors() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Declares a warp's product of 16 rows by 8, of 32 bytes each. Of the left rows lane / 4 and lane / 4 + 8 in turn, a
// thread has word lane % 4 of the first 16 bytes and then of the rest; and the same two words of right row lane / 4.
// Its sum i is in row lane / 4 + i / 2 * 8 and column lane % 4 * 2 + i % 2.
#define QG_WARP_MMA(Name, Number, kind, types)                                                             \
  struct Name {                                                                                            \
    using Sum = Number;                                                                                    \
    static QG_FN void run(Sum* d, const u32 (&a)[4], u32 low, u32 high) {                                  \
      asm volatile("mma.sync.aligned.m16n8" types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                   : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                        \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high));                     \
    }                                                                                                      \
  };

#define QG_HALF_WARP_MMA(Name, types) QG_WARP_MMA(Name, float, "+f", "k16.row.col.f32." types ".f32")
#define QG_FLOAT_WARP_MMA(Name, types) QG_WARP_MMA(Name, float, "+f", "k32.row.col.f32." types ".f32")
#define QG_INTEGER_WARP_MMA(Name, types) QG_WARP_MMA(Name, int, "+r", "k32.row.col.s32." types ".s32")

}  // namespace qg::ampere
