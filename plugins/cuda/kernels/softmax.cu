// Softmax and LogSoftmax.
#include "row.cuh"

template <class R> INLINE void softmax(const Rows &p) {
    R row(p);
    bool logarithm = p.logarithm;
    // fmaxf drops a NaN, which then spoils the sum instead.
    auto greater = [](float a, float b) { return fmaxf(a, b); };
    float top, sum = 0;
    if constexpr (R::IS_HELD) {
        top = row.fold(lowest(), greater, [](float x) { return x; });
        sum = row.sum([&](float &x) {
            float power = expf(x - top);
            if (!logarithm) x = power;
            return power;
        });
    } else {
        // One pass does for both, with the sum relative to the greatest value so far.
        float own = LOWEST_FINITE;
        row.each([&](auto &values, typename R::Index) {
            float moved = own;
            UNROLL for (float x : values) moved = fmaxf(moved, x);
            if (moved > own) sum *= expf(own - moved), own = moved;
            UNROLL for (float x : values) sum += expf(x - own);
        });
        top = across(own, row.lanes, greater);
        sum = across(sum * expf(own - top), row.lanes, [](float a, float b) { return a + b; });
    }
    float scale = 1.0f / sum, shift = logarithm ? logf(sum) : 0.0f;
    row.write([&](auto &values, typename R::Index) {
        UNROLL for (float &x : values) {
            x = logarithm ? x - top - shift : (R::IS_HELD ? x : expf(x - top)) * scale;
        }
    });
}

ROW_KERNELS(softmax)
