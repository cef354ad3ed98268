// Element types, their conversions, and how a kernel is declared. NVRTC comes with no headers, so
// nothing here or in any module includes one of the toolkit's.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};
// Any byte but 0 is true.
struct boolean {
    u8 byte;
};

#include "parameters.cuh"

#define INLINE __device__ __forceinline__

// A launch that allows programmatic stream serialization may start once each block of the launch
// before it has called `admit_next_launch`. Until `await_last_launch` it may read only constants,
// and write nothing. Both do nothing in an ordinary launch.
INLINE void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
INLINE void await_last_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The symbol ends in the name of the struct, so a launch with another struct finds no function. The
// body of such a kernel calls `await_last_launch` itself.
#define EARLY_KERNEL(name, Parameters, ...)                                                        \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                                      \
        name##_##Parameters(const __grid_constant__ Parameters p)
#define BOUNDED_KERNEL(name, Parameters, ...)                                                      \
    INLINE void body_of_##name(const Parameters &p);                                               \
    EARLY_KERNEL(name, Parameters, __VA_ARGS__) {                                                  \
        admit_next_launch();                                                                       \
        await_last_launch();                                                                       \
        body_of_##name(p);                                                                         \
    }                                                                                              \
    INLINE void body_of_##name(const Parameters &p)
#define KERNEL(name, Parameters) BOUNDED_KERNEL(name, Parameters, BLOCK)

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

INLINE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Arithmetic is done on widened values: float for the 16-bit floats, and bool for boolean.
template <class E> INLINE E widen(E value) { return value; }
INLINE float widen(f16 value) { return half_to_float(value.bits); }
INLINE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
INLINE bool widen(boolean value) { return value.byte != 0; }

template <class E> using Wide = decltype(widen(E()));

// Rounds to the nearest, and to even on a tie.
template <class E> INLINE E narrow(Wide<E> value) { return value; }
template <> INLINE f16 narrow<f16>(float value) { return {float_to_half(value)}; }
template <> INLINE boolean narrow<boolean>(bool value) { return {u8(value)}; }
template <> INLINE bf16 narrow<bf16>(float value) {
    u32 bits = __float_as_uint(value);
    return {u16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Neighbouring elements that move in one access, of at most 16 bytes.
template <class E, int COUNT> struct alignas(sizeof(E) * COUNT) Pack {
    E at[COUNT];
};

INLINE float infinity() { return __uint_as_float(0x7f800000); }
constexpr float LOWEST_FINITE = -3.4028234664e38f;

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

template <class N> INLINE bool is_nan(N x) { return x != x; }

// Unlike fmaxf and fminf, these keep a NaN.
template <class N> INLINE N greatest(N a, N b) { return a > b || is_nan(a) ? a : b; }
template <class N> INLINE N least(N a, N b) { return a < b || is_nan(a) ? a : b; }

// Exact for a dividend below 2^31.
INLINE u32 quotient(u32 dividend, const Divisor &by) {
    return (__umulhi(dividend, by.multiplier) + dividend) >> by.shift;
}

// This thread's number in the grid.
INLINE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// A loop that the whole grid shares.
#define EACH_ITEM(count)                                                                           \
    ROLLED for (i64 item = thread_number(); item < (count); item += i64(gridDim.x) * blockDim.x)

// Turns an index that may count from the end into one below `n`, or else raises the fault.
INLINE bool resolve(i64 &index, i64 n, u64 fault) {
    if (index < 0) index += n;
    if (index >= 0 && index < n) return true;
    *reinterpret_cast<u32 *>(fault) = FAULT_INDEX;
    return false;
}

// A module that is compiled for one dtype has it as T, and computes in W.
#ifdef ELEMENT
using T = ELEMENT;
using W = Wide<T>;
constexpr int PACK = 16 / sizeof(T);

#if defined(ELEMENT_IS_FLOAT)
INLINE W plus(W a, W b) { return a + b; }
INLINE W minus(W a, W b) { return a - b; }
INLINE W times(W a, W b) { return a * b; }
INLINE W lowest() { return -infinity(); }
INLINE W highest() { return infinity(); }
#elif defined(ELEMENT_IS_INTEGER)
// Signed overflow is undefined, and these must wrap.
INLINE W plus(W a, W b) { return W(u64(a) + u64(b)); }
INLINE W minus(W a, W b) { return W(u64(a) - u64(b)); }
INLINE W times(W a, W b) { return W(u64(a) * u64(b)); }
INLINE W highest() { return W(~0ull >> (65 - 8 * sizeof(W))); }
INLINE W lowest() { return -highest() - 1; }
#endif
#endif
