// What each elementwise op makes of widened values. Generated kernels share these with the ops'
// own, and all are compiled with no contraction into FMAs, so both give the same bits.
#pragma once
#include "activation.cuh"
#include "cast.cuh"
#include "map.cuh"

namespace op {

template <class N> constexpr bool IS_REAL = IS_SAME<N, float>;

// Signed overflow is undefined, and these must wrap.
#define ARITHMETIC(name, sign)                                                                     \
    template <class N> INLINE N name(N a, N b) {                                                   \
        if constexpr (IS_REAL<N>) return a sign b;                                                 \
        else return N(u64(a) sign u64(b));                                                         \
    }
ARITHMETIC(Add, +)
ARITHMETIC(Sub, -)
ARITHMETIC(Mul, *)

#define TEST(name, sign)                                                                           \
    template <class N> INLINE bool name(N a, N b) { return a sign b; }
TEST(And, &&)
TEST(Equal, ==)
TEST(Greater, >)
TEST(GreaterOrEqual, >=)
TEST(Less, <)
TEST(LessOrEqual, <=)
TEST(Or, ||)
TEST(Xor, !=)

INLINE bool Not(bool x) { return !x; }
template <class N> INLINE N Where(bool condition, N a, N b) { return condition ? a : b; }
template <class N> INLINE N Max(N a, N b) { return greatest(a, b); }
template <class N> INLINE N Min(N a, N b) { return least(a, b); }
template <class N> INLINE N Relu(N x) { return greatest(x, N(0)); }
template <class N> INLINE N Sign(N x) { return x > 0 ? N(1) : x < 0 ? N(-1) : x; }
template <class N> INLINE N Neg(N x) { return Sub(N(0), x); }
template <class N> INLINE N Abs(N x) { return x < 0 ? Neg(x) : x; }

// These are long, and would be repeated for each element of a pack.
inline __device__ __noinline__ float Sin(float x) { return sinf(x); }
inline __device__ __noinline__ float Cos(float x) { return cosf(x); }
inline __device__ __noinline__ float any_power(float a, float b) { return powf(a, b); }

INLINE float clamped(float x) { return least(greatest(x, 0.0f), 1.0f); }

INLINE float Abs(float x) { return fabsf(x); }
INLINE float Atan(float x) { return atanf(x); }
INLINE float Ceil(float x) { return ceilf(x); }
INLINE float Div(float a, float b) { return a / b; }
INLINE float Erf(float x) { return erff(x); }
INLINE float Exp(float x) { return expf(x); }
INLINE float Expm1(float x) { return expm1f(x); }
INLINE float Floor(float x) { return floorf(x); }
INLINE float Gelu(float x) { return gelu(x); }
INLINE float GeluTanh(float x) { return gelu_tanh(x); }
INLINE float HardSigmoid(float x, float alpha, float beta) { return clamped(fmaf(alpha, x, beta)); }
INLINE float HardSwish(float x) { return x * clamped((x + 3.0f) * (1.0f / 6.0f)); }
INLINE float LeakyRelu(float x, float alpha) { return x < 0.0f ? alpha * x : x; }
INLINE float Log(float x) { return logf(x); }
INLINE float Log1p(float x) { return log1pf(x); }
INLINE float Neg(float x) { return -x; }
// Models square and cube, in normalisation and in GELU.
INLINE float Pow(float a, float b) {
    return b == 2.0f ? a * a : b == 3.0f ? a * a * a : any_power(a, b);
}
INLINE float Reciprocal(float x) { return 1.0f / x; }
INLINE float Round(float x) { return rintf(x); }
INLINE float Sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float Sqrt(float x) { return sqrtf(x); }
INLINE float Tanh(float x) { return tanhf(x); }

} // namespace op
