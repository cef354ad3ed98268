// Elementwise ops of one input.
#include "elementwise.cuh"

#define UNARY(name, ...)                                                                           \
    KERNEL(name, Map) {                                                                            \
        map<T, T>(p, [&](W x) { return op::name(__VA_ARGS__); });                                  \
    }

UNARY(Abs, x)
UNARY(Neg, x)
UNARY(Relu, x)
UNARY(Sign, x)

#ifdef ELEMENT_IS_FLOAT
UNARY(Atan, x)
UNARY(Ceil, x)
UNARY(Cos, x)
UNARY(Erf, x)
UNARY(Exp, x)
UNARY(Expm1, x)
UNARY(Floor, x)
UNARY(Gelu, x)
UNARY(GeluTanh, x)
UNARY(HardSigmoid, x, p.alpha, p.beta)
UNARY(HardSwish, x)
UNARY(LeakyRelu, x, p.alpha)
UNARY(Log, x)
UNARY(Log1p, x)
UNARY(Reciprocal, x)
UNARY(Round, x)
UNARY(Sigmoid, x)
UNARY(Sin, x)
UNARY(Sqrt, x)
UNARY(Tanh, x)
#endif
