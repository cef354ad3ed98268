// Elementwise ops of one input.
#include "activation.cuh"
#include "map.cuh"

#define UNARY(name, Y, result)                                                                     \
    KERNEL(name, Map) {                                                                            \
        map1<Y, T>(p, [&](W x) { return result; });                                                \
    }

UNARY(Relu, T, greatest(x, W(0)))
UNARY(Sign, T, x > 0 ? W(1) : x < 0 ? W(-1) : x)

#ifdef ELEMENT_IS_INTEGER
UNARY(Abs, T, x < 0 ? minus(0, x) : x)
UNARY(Neg, T, minus(0, x))
#else
// Their reduction of large arguments is long, and would be repeated for each element of a pack.
static __device__ __noinline__ float sine(float x) { return sinf(x); }
static __device__ __noinline__ float cosine(float x) { return cosf(x); }

INLINE float clamped(float x) { return least(greatest(x, 0.0f), 1.0f); }

UNARY(Abs, T, fabsf(x))
UNARY(Atan, T, atanf(x))
UNARY(Ceil, T, ceilf(x))
UNARY(Cos, T, cosine(x))
UNARY(Erf, T, erff(x))
UNARY(Exp, T, expf(x))
UNARY(Expm1, T, expm1f(x))
UNARY(Floor, T, floorf(x))
UNARY(Gelu, T, gelu(x))
UNARY(GeluTanh, T, gelu_tanh(x))
UNARY(HardSigmoid, T, clamped(p.alpha * x + p.beta))
UNARY(HardSwish, T, x * clamped((x + 3.0f) * (1.0f / 6.0f)))
UNARY(LeakyRelu, T, x < 0.0f ? p.alpha * x : x)
UNARY(Log, T, logf(x))
UNARY(Log1p, T, log1pf(x))
UNARY(Neg, T, -x)
UNARY(Reciprocal, T, 1.0f / x)
UNARY(Round, T, rintf(x))
UNARY(Sigmoid, T, 1.0f / (1.0f + expf(-x)))
UNARY(Sin, T, sine(x))
UNARY(Sqrt, T, sqrtf(x))
UNARY(Tanh, T, tanhf(x))
#endif
