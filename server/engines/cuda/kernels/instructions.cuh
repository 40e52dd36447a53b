// The instructions that CUDA C has no syntax for. The kernels include none of NVIDIA's headers, so
// that NVRTC alone can compile them.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// One F16 value, and two of them in one register. The first of the two is in the low bits.
typedef u16 f16;
typedef u32 f16x2;

#define DEVICE __device__ __forceinline__
#define KERNEL(max_threads) extern "C" __global__ __launch_bounds__(max_threads, 1) void

DEVICE f16 to_f16(float value) {
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
}

DEVICE f16x2 to_f16x2(float first, float second) {
    f16x2 result;
    // The instruction takes the high half first.
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
    return result;
}

DEVICE float to_float(f16 value) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
    return result;
}

DEVICE f16x2 subtract_f16x2(f16x2 a, f16x2 b) {
    f16x2 result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE f16x2 multiply_f16x2(f16x2 a, f16x2 b) {
    f16x2 result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE f16x2 fma_f16x2(f16x2 a, f16x2 b, f16x2 c) {
    f16x2 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Returns a word with one half of `word` in both of its halves.
DEVICE f16x2 both_halves(f16x2 word, bool takes_second) {
    f16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[takes_second]));
    return word;
}

// Returns (bits & mask) | others. With two constants, the compiler would take two instructions.
DEVICE u32 mask_and_join(u32 bits, u32 mask, u32 others) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
    return result;
}

// Returns 2^x to about 22 bits. It is exactly 1 at 0, and exactly 0 at minus infinity.
DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

DEVICE float fast_reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

DEVICE u32 shared_address(const void *pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

DEVICE void prefetch(const void *source) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

// An optimisation barrier: the compiler keeps this pointer, and does not work it out again.
template <typename T> DEVICE void keep_in_register(T *&pointer) {
    asm("" : "+l"(pointer));
}

// Starts to copy 16 bytes from global memory to shared memory. If they do not exist, the source is
// not read, and the target gets zeros. Both addresses must be multiples of 16.
DEVICE void copy_async(void *target, const void *source, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(target)), "l"(source), "r"(exists ? 16 : 0)
                 : "memory");
}

// Makes a group of the copies that this thread has started since its last group.
DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all but this thread's last PENDING groups are complete. Other threads may read their
// bytes only after a barrier.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The warp adds the product of a 16 x 16 matrix A and a 16 x 8 matrix B to `sums`. With g = lane /
// 4 and t = lane % 4, a lane holds these elements:
//
//   a.x  A[g][2t, 2t+1]      a.z  A[g][2t+8, 2t+9]      b_low   B[2t, 2t+1][g]
//   a.y  A[g+8][2t, 2t+1]    a.w  A[g+8][2t+8, 2t+9]    b_high  B[2t+8, 2t+9][g]
//
//   sums[0, 1]  row g, columns 2t and 2t+1              sums[2, 3]  the same of row g+8
DEVICE void mma(float (&sums)[4], uint4 a, f16x2 b_low, f16x2 b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

// The warp loads four 8 x 8 matrices of F16 from shared memory. Lane 8m + r points to row r of
// matrix m. Each lane gets rows 2t and 2t+1 of column g of each matrix, which is how `mma` takes B.
DEVICE uint4 load_transposed(const void *row) {
    uint4 result;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
                 : "r"(shared_address(row))
                 : "memory");
    return result;
}
