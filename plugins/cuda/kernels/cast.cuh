// Conversions between dtypes. Each rounds once; integers wrap, and floats truncate.
#pragma once
#include "prelude.cuh"

// Truncates, and sets the last bit if anything was lost. Rounding the result to a narrower float
// is then the same as rounding the value itself.
INLINE float rounded_to_odd(f64 x) {
    float nearest = float(x);
    f64 size = nearest < 0 ? -f64(nearest) : f64(nearest), exact = x < 0 ? -x : x;
    return __uint_as_float((__float_as_uint(nearest) - (size > exact)) |
                           (size > exact || size < exact));
}

INLINE float rounded_to_odd(u64 x) {
    int lost = x >> 24 ? 40 - __clzll(x) : 0;
    u64 kept = x >> lost;
    return float((kept | (kept << lost != x)) << lost);
}

INLINE float rounded_to_odd(float x) { return x; }
INLINE float rounded_to_odd(bool x) { return x; }
INLINE float rounded_to_odd(i64 x) {
    return x < 0 ? -rounded_to_odd(0 - u64(x)) : rounded_to_odd(u64(x));
}
INLINE float rounded_to_odd(i32 x) { return rounded_to_odd(i64(x)); }

// The integer's low 64 bits. A float that no integer holds gives 0.
template <class N> INLINE u64 integer_bits(N x) { return u64(x); }
INLINE u64 integer_bits(f64 x) {
    return x >= 0 && x < 0x1p64 ? u64(x) : x < 0 && x >= -0x1p63 ? u64(i64(x)) : 0;
}
INLINE u64 integer_bits(float x) { return integer_bits(f64(x)); }

// From a widened value.
template <class To, class N> INLINE To cast(N x) {
    if constexpr (IS_SAME<To, boolean>) return narrow<To>(x != N(0));
    else if constexpr (IS_SAME<To, f32> || IS_SAME<To, f64>) return To(x);
    else if constexpr (IS_SAME<Wide<To>, float>) return narrow<To>(rounded_to_odd(x));
    else return To(integer_bits(x));
}
