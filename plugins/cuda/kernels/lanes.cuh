// Combines values across a group of threads. A group is `lanes` neighbours of one block, where
// `lanes` is a power of two. Every thread of the block must take part, with work or without.
#pragma once
#include "prelude.cuh"

INLINE u32 exchange(u32 value, u32 distance) {
    return __shfl_xor_sync(0xffffffff, value, distance);
}
INLINE i32 exchange(i32 value, u32 distance) { return exchange(u32(value), distance); }
INLINE float exchange(float value, u32 distance) {
    return __uint_as_float(exchange(__float_as_uint(value), distance));
}
INLINE i64 exchange(i64 value, u32 distance) {
    u64 high = exchange(u32(u64(value) >> 32), distance);
    return high << 32 | exchange(u32(value), distance);
}

template <class A, class F> INLINE A across_warp(A value, u32 lanes, F combine) {
    ROLLED for (u32 distance = lanes / 2; distance; distance /= 2) value =
        combine(value, exchange(value, distance));
    return value;
}

// Gives every thread its group's total. `combine` is commutative.
template <class A, class F> INLINE A across(A value, u32 lanes, F combine) {
    if (lanes <= 32) return across_warp(value, lanes, combine);
    __shared__ A totals[32];
    value = across_warp(value, 32, combine);
    u32 warp = threadIdx.x / 32, warps = lanes / 32;
    // An earlier call's totals may still be being read.
    __syncthreads();
    if (threadIdx.x % 32 == 0) totals[warp] = value;
    __syncthreads();
    return across_warp(totals[(warp & ~(warps - 1)) + (threadIdx.x & (warps - 1))], warps, combine);
}

// This thread's place in its group, and its group's number in the grid.
INLINE u32 lane_of(u32 lanes) { return threadIdx.x & (lanes - 1); }
INLINE i64 group_of(u32 lanes) { return thread_number() >> (63 - __clzll(lanes)); }
