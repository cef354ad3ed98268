// Elementwise ops of two inputs: arithmetic and comparisons, or for booleans, logic.
#include "map.cuh"

#define BINARY(name, Y, result)                                                                    \
    KERNEL(name, Map) {                                                                            \
        map2<Y, T>(p, [&](W a, W b) { return result; });                                           \
    }

BINARY(Equal, boolean, a == b)

#ifdef ELEMENT_IS_BOOLEAN
BINARY(And, T, a && b)
BINARY(Or, T, a || b)
BINARY(Xor, T, a != b)
KERNEL(Not, Map) {
    map1<T, T>(p, [](bool x) { return !x; });
}
#else
BINARY(Add, T, plus(a, b))
BINARY(Sub, T, minus(a, b))
BINARY(Mul, T, times(a, b))
BINARY(Max, T, greatest(a, b))
BINARY(Min, T, least(a, b))
BINARY(Greater, boolean, a > b)
BINARY(GreaterOrEqual, boolean, a >= b)
BINARY(Less, boolean, a < b)
BINARY(LessOrEqual, boolean, a <= b)

// The remainder of a division that rounds down, from that of one that truncates.
INLINE W floored(W rest, W divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0) ? plus(rest, divisor) : rest;
}
#endif

#ifdef ELEMENT_IS_FLOAT
static __device__ __noinline__ float any_power(float a, float b) { return powf(a, b); }

static __device__ __noinline__ float modulo(float a, float b, bool truncates) {
    float rest = fmodf(a, b);
    return truncates ? rest : copysignf(floored(rest, b), b);
}

BINARY(Div, T, a / b)
BINARY(Mod, T, modulo(a, b, p.mode))
// Models square and cube, in normalisation and in GELU.
BINARY(Pow, T, b == 2.0f ? a * a : b == 3.0f ? a * a * a : any_power(a, b))
#endif

#ifdef ELEMENT_IS_INTEGER
INLINE W division_by_zero(const Map &p) {
    *reinterpret_cast<u32 *>(p.fault) = FAULT_DIVISION;
    return 0;
}

// A negative exponent truncates, as division does.
INLINE W power(W base, W exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    W result = 1;
    for (u64 bits = exponent < 0 ? exponent & 1 : exponent; bits; bits >>= 1) {
        if (bits & 1) result = times(result, base);
        base = times(base, base);
    }
    return result;
}

BINARY(Div, T, b == 0 ? division_by_zero(p) : b == -1 ? minus(0, a) : a / b)
BINARY(Mod, T, b == 0 ? division_by_zero(p) : b == -1 ? 0 : p.mode ? a % b : floored(a % b, b))
BINARY(Pow, T, power(a, b))
BINARY(BitwiseAnd, T, a & b)
BINARY(BitwiseOr, T, a | b)
BINARY(BitwiseXor, T, a ^ b)
#endif
