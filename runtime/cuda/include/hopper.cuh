// The instructions of sm90a that the matmul uses: clusters, barriers in shared memory, TMA and wgmma.

namespace qg::hopper {

struct alignas(64) TensorMap { u64 opaque[16]; };

QG_FN u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

QG_FN void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

template <int Count> QG_FN void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> QG_FN void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

struct Barrier {
  u32 address;

  QG_FN void initialize(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;" ::"r"(address), "r"(arrivals) : "memory");
  }

  QG_FN void wait(u32 parity) const {
    asm volatile("{ .reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again; }" ::"r"(address), "r"(parity) : "memory");
  }

  QG_FN void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // At the same barrier of a block of the cluster.
  QG_FN void arrive_in(u32 block) const {
    asm volatile("{ .reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address), "r"(block) : "memory");
  }
};

QG_FN void copy(const TensorMap& map, u32 column, u32 row, u32 to, Barrier done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(done.address), "r"(column), "r"(row) : "memory");
}

QG_FN void copy_to_both(const TensorMap& map, u32 column, u32 row, u32 to, Barrier done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(to), "l"(&map), "r"(done.address), "r"(column), "r"(row), "h"(u16(3)) : "memory");
}

// Of rows of 128 bytes that TMA has swizzled, eight rows every 1024 bytes.
QG_FN u64 descriptor(u32 address) { return u64(1) << 62 | u64(64) << 32 | 1 << 16 | (address & 0x3ffff) >> 4; }

QG_FN void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QG_FN void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
QG_FN void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a use of the sums across the wait for them.
QG_FN void pin(float (&sums)[64]) { QG_UNROLL for (int i = 0; i < 64; ++i) asm volatile("" : "+f"(sums[i])::"memory"); }
QG_FN void pin(int (&sums)[64]) { QG_UNROLL for (int i = 0; i < 64; ++i) asm volatile("" : "+r"(sums[i])::"memory"); }

#define QG_EIGHT(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), kind(d[i + 4]), kind(d[i + 5]), kind(d[i + 6]), kind(d[i + 7])

// Declares a product of [64, 32] by [128, 32]. A thread's sum i is in row lane / 4 + i / 2 % 2 * 8 of its warp's
// sixteen, and in column i / 4 * 8 + lane % 4 * 2 + i % 2.
#define QG_PRODUCT(Name, Number, kind, types, rest)                                                                     \
  struct Name {                                                                                                         \
    using Sum = Number;                                                                                                 \
    static QG_FN void run(Sum (&d)[64], u64 a, u64 b, bool accumulate) {                                                \
      asm volatile("{ .reg .pred p;\nsetp.ne.b32 p, %66, 0;\nwgmma.mma_async.sync.aligned.m64n128k32." types            \
                   " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20,"   \
                   " %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39,"    \
                   " %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58,"    \
                   " %59, %60, %61, %62, %63}, %64, %65, p" rest "; }"                                                  \
                   : QG_EIGHT(kind, 0), QG_EIGHT(kind, 8), QG_EIGHT(kind, 16), QG_EIGHT(kind, 24), QG_EIGHT(kind, 32),  \
                     QG_EIGHT(kind, 40), QG_EIGHT(kind, 48), QG_EIGHT(kind, 56)                                         \
                   : "l"(a), "l"(b), "r"(u32(accumulate)));                                                             \
    }                                                                                                                   \
  };

#define QG_FLOAT_PRODUCT(Name, types) QG_PRODUCT(Name, float, "+f", "f32." types, ", 1, 1")
#define QG_INTEGER_PRODUCT(Name, types) QG_PRODUCT(Name, int, "+r", "s32." types, "")

}  // namespace qg::hopper
