// The parts of a matrix product that cuBLASLt does not do.
#include "activation.cuh"
#include "map.cuh"

// An output to a thread: for integers, for K = 0, and for whatever cuBLASLt has no algorithm for.
KERNEL(multiply, Multiply) {
    EACH_ITEM(p.batch * p.m * p.n) {
        i64 column = item % p.n, row = item / p.n % p.m, matrix = item / p.n / p.m;
        const T *a =
            reinterpret_cast<const T *>(p.a) + matrix * p.a_strides[0] + row * p.a_strides[1];
        const T *b =
            reinterpret_cast<const T *>(p.b) + matrix * p.b_strides[0] + column * p.b_strides[2];
        W sum = 0;
        for (i64 i = 0; i < p.k; i++)
            sum = plus(sum, times(widen(a[i * p.a_strides[2]]), widen(b[i * p.b_strides[1]])));
        i64 at = matrix * p.y_stride + row * p.n + column;
        if (p.bias) sum = plus(sum, widen(reinterpret_cast<const T *>(p.bias)[column]));
        if (p.residual) sum = plus(sum, widen(reinterpret_cast<const T *>(p.residual)[at]));
        if (p.is_wide) {
            reinterpret_cast<W *>(p.y)[at] = sum;
        } else {
            reinterpret_cast<T *>(p.y)[at] = narrow<T>(sum);
        }
    }
}

#ifdef ELEMENT_IS_FLOAT
// Adds the bias and the residual to float32 sums, applies the activation in `mode`, and rounds
// once.
KERNEL(finish, Map) {
    map3<T, f32, Optional<T>, Optional<T>>(p, [&](float sum, float bias, float residual) {
        return activate(sum + bias + residual, p.mode);
    });
}
#endif
