// The instructions of sm90a that the matmul uses: clusters, TMA and wgmma.

#pragma once

#include "ampere.cuh"

namespace qg::hopper {

using namespace ampere;

struct alignas(64) TensorMap { u64 opaque[16]; };

// From the same place in a block of the cluster.
QG_FN Unit<16> load_from(u32 block, const void* pointer) {
  Unit<16> v;
  asm volatile("{ .reg .b32 there;\nmapa.shared::cluster.u32 there, %4, %5;\nld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [there]; }"
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3]) : "r"(shared_address(pointer)), "r"(block) : "memory");
  return v;
}

// The inverse of `load_matrices`.
QG_FN void store_matrices(void* row, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// Adds a warp's 16 rows of 16 bytes, as two such matrices, by 8 rows, as one. The sums lie as a product's below.
QG_FN void multiply_bytes(u32 (&sums)[4], u32 upper, u32 lower, u32 right) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) : "r"(upper), "r"(lower), "r"(right));
}

// One lane of a whole warp. Unlike a test of the lane, this lets the compiler keep to uniform registers.
QG_FN bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Publishing this thread's writes costs a fence.
template <bool Publishes = false>
QG_FN void sync_cluster() {
  if constexpr (Publishes) asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  else asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

template <int Count> QG_FN void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> QG_FN void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

QG_FN void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Into the L2 cache, which is safe before `follow_stream`.
QG_FN void prefetch(const TensorMap& map, u32 column, u32 row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

QG_FN void copy(const TensorMap& map, u32 column, u32 row, u32 to, Barrier done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(done.address), "r"(column), "r"(row) : "memory");
}

// Of what is read once, which then leaves the L2 cache first.
QG_FN void copy_once(const TensorMap& map, u32 column, u32 row, u32 to, Barrier done) {
  asm volatile("{ .reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
               "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3, %4}], [%2], policy; }"
               ::"r"(to), "l"(&map), "r"(done.address), "r"(column), "r"(row) : "memory");
}

// A run of whole, aligned vectors.
QG_FN void copy_bytes(const u8* from, u32 size, u32 to, Barrier done, bool once) {
  u64 policy;
  if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(size), "r"(done.address), "l"(policy) : "memory");
}

QG_FN void prefetch_bytes(const u8* from, u32 size) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size)); }

QG_FN void copy_to_both(const TensorMap& map, u32 column, u32 row, u32 to, Barrier done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(to), "l"(&map), "r"(done.address), "r"(column), "r"(row), "h"(u16(3)) : "memory");
}

// The tensor cores see what `copy_vector` wrote after a barrier and this.
QG_FN void fence_vectors() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Of rows of 128 bytes that TMA has swizzled, eight rows every 1024 bytes, so many vectors of 16 after `start`.
QG_FN u64 descriptor(u32 start, u32 vectors) { return u64(1) << 62 | u64(64) << 32 | ((1 << 16 | (start & 0x3ffff) >> 4) + vectors); }

QG_FN void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QG_FN void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending = 0> QG_FN void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }

// Keeps the compiler from moving the making or the use of these registers across a fence or a wait.
template <int N> QG_FN void pin(float (&v)[N]) { QG_UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(v[i])::"memory"); }
template <class Word, int N> QG_FN void pin(Word (&v)[N]) { QG_UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(v[i])::"memory"); }

// The left operand: a descriptor, or registers. Of its warp's sixteen rows, a thread's register i has a pair of
// row lane / 4 + i % 2 * 8, at i / 2 * 8 + lane % 4 * 2.
struct Left {
  u64 descriptor;
  u32 pairs[4];
};

#define QG_FOUR(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define QG_SIXTEEN(kind, i) QG_FOUR(kind, i), QG_FOUR(kind, i + 4), QG_FOUR(kind, i + 8), QG_FOUR(kind, i + 12)
#define QG_SUMS_8(kind) QG_FOUR(kind, 0)
#define QG_SUMS_16(kind) QG_SUMS_8(kind), QG_FOUR(kind, 4)
#define QG_SUMS_32(kind) QG_SIXTEEN(kind, 0)
#define QG_SUMS_64(kind) QG_SUMS_32(kind), QG_SIXTEEN(kind, 16)
#define QG_SUMS_96(kind) QG_SUMS_64(kind), QG_SIXTEEN(kind, 32)
#define QG_SUMS_128(kind) QG_SUMS_96(kind), QG_SIXTEEN(kind, 48)
#define QG_SUMS_192(kind) QG_SUMS_128(kind), QG_SIXTEEN(kind, 64), QG_SIXTEEN(kind, 80)
#define QG_SUMS_256(kind) QG_SUMS_192(kind), QG_SIXTEEN(kind, 96), QG_SIXTEEN(kind, 112)
#define QG_LIST_8 "%7, %8, %9, %10"
#define QG_LIST_16 QG_LIST_8 ", %11, %12, %13, %14"
#define QG_LIST_32 QG_LIST_16 ", %15, %16, %17, %18, %19, %20, %21, %22"
#define QG_LIST_64 QG_LIST_32 ", %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38"
#define QG_LIST_96 QG_LIST_64 ", %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54"
#define QG_LIST_128 QG_LIST_96 ", %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70"
#define QG_LIST_192 QG_LIST_128 ", %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86" \
                               ", %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102"
#define QG_LIST_256 QG_LIST_192 ", %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118" \
                               ", %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130, %131, %132, %133, %134"

// Declares a product of 64 rows by N rows, of 32 bytes each. A thread's sum i is in row lane / 4 + i / 2 % 2 * 8 of
// its warp's sixteen, and in column i / 4 * 8 + lane % 4 * 2 + i % 2. Inputs are bound first, to keep their numbers.
#define QG_MMA(Name, N, Number, kind, types, left, rest)                                                       \
  struct Name {                                                                                                    \
    using Sum = Number;                                                                                            \
    static constexpr int width = N;                                                                                \
    static QG_FN void run(Sum (&d)[N / 2], hopper::Left a, u64 b, u32 accumulate) {                                \
      asm volatile("{ .reg .pred p;\nsetp.ne.b32 p, %6, 0;\nwgmma.mma_async.sync.aligned.m64n" #N types            \
                   " {" QG_LIST_##N "}, " left ", %5, p" rest "; }"                                                \
                   : "+l"(a.descriptor), "+r"(a.pairs[0]), "+r"(a.pairs[1]), "+r"(a.pairs[2]), "+r"(a.pairs[3]),   \
                     "+l"(b), "+r"(accumulate), QG_SUMS_##N(kind));                                                \
    }                                                                                                              \
  };

#define QG_FLOAT_MMA(Name, N, types) QG_MMA(Name, N, float, "+f", "k32.f32." types, "%0", ", 1, 1")
#define QG_INTEGER_MMA(Name, N, types) QG_MMA(Name, N, int, "+r", "k32.s32." types, "%0", "")
#define QG_REGISTER_MMA(Name, N, types) QG_MMA(Name, N, float, "+f", "k16.f32." types, "{%1, %2, %3, %4}", ", 1, 1, 0")
#define QG_FLOAT_REGISTER_MMA(Name, N, types) QG_MMA(Name, N, float, "+f", "k32.f32." types, "{%1, %2, %3, %4}", ", 1, 1")
#define QG_INTEGER_REGISTER_MMA(Name, N, types) QG_MMA(Name, N, int, "+r", "k32.s32." types, "{%1, %2, %3, %4}", "")

}  // namespace qg::hopper
