// LayerNormalization and RMSNormalization. The variance is of centred values, so a large mean does
// not cancel it away.
#include "row.cuh"

template <class R> INLINE void layer_norm(const Rows &p) {
    R row(p);
    float mean = p.is_centred ? row.sum([](float x) { return x; }) / float(p.n) : 0.0f;
    float variance = row.sum([&](float x) { return (x - mean) * (x - mean); }) / float(p.n);
    float inverse = 1.0f / sqrtf(variance + p.epsilon);
    row.write([&](auto &values, typename R::Index at) {
        constexpr int WIDTH = sizeof values / sizeof(float);
        float scale[WIDTH], bias[WIDTH] = {};
        R::read_common(reinterpret_cast<const T *>(p.scale) + at, scale);
        if (p.bias) R::read_common(reinterpret_cast<const T *>(p.bias) + at, bias);
        UNROLL for (int j = 0; j < WIDTH; j++) values[j] =
            (values[j] - mean) * inverse * scale[j] + bias[j];
    });
}

ROW_KERNELS(layer_norm)
