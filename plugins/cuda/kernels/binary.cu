// Elementwise ops of two inputs: arithmetic and comparisons, or for booleans, logic.
#include "elementwise.cuh"

#define BINARY(name, Y, result)                                                                    \
    KERNEL(name, Map) {                                                                            \
        map<Y, T, T>(p, [&](W a, W b) { return result; });                                         \
    }
#define OP(name, Y) BINARY(name, Y, op::name(a, b))

OP(Equal, boolean)

#ifdef ELEMENT_IS_BOOLEAN
OP(And, T)
OP(Or, T)
OP(Xor, T)
KERNEL(Not, Map) {
    map<T, T>(p, [](bool x) { return op::Not(x); });
}
#else
OP(Add, T)
OP(Sub, T)
OP(Mul, T)
OP(Max, T)
OP(Min, T)
OP(Greater, boolean)
OP(GreaterOrEqual, boolean)
OP(Less, boolean)
OP(LessOrEqual, boolean)

// The remainder of a division that rounds down, from that of one that truncates.
INLINE W floored(W rest, W divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0) ? plus(rest, divisor) : rest;
}
#endif

#ifdef ELEMENT_IS_FLOAT
static __device__ __noinline__ float modulo(float a, float b, bool truncates) {
    float rest = fmodf(a, b);
    return truncates ? rest : copysignf(floored(rest, b), b);
}

OP(Div, T)
BINARY(Mod, T, modulo(a, b, p.mode))
OP(Pow, T)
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
