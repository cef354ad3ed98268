// What the kernels of attention share: which keys a query sees, and the parts of the form that are
// not products.
#pragma once
#include "prelude.cuh"

// One sequence. Query i sees the keys from i + first to i + last that are below `length`.
struct Sequence {
    i64 length, first, last;

    INLINE Sequence(const Attention &p, i64 batch) {
        length = p.lengths ? reinterpret_cast<const i64 *>(p.lengths)[batch] : p.keys;
        if (u64(length) > u64(p.keys)) {
            *reinterpret_cast<u32 *>(p.fault) = FAULT_INDEX;
            length = p.keys;
        }
        i64 past = p.has_past ? 0 : length - p.queries;
        first = p.first + past, last = p.last + past;
    }
};

// A place in a tensor whose strides are of the batch, the head and the token.
template <class E>
INLINE E *locate(u64 address, const i64 *strides, i64 batch, i64 head, i64 token) {
    return reinterpret_cast<E *>(address) + batch * strides[0] + head * strides[1] +
           token * strides[2];
}

// The bias and the mask of one query.
struct Terms {
    const T *bias;
    const u8 *mask;

    INLINE Terms(const Attention &p, i64 batch, i64 head, i64 query)
        : bias(locate<T>(p.bias, p.bias_strides, batch, head, query)),
          mask(locate<u8>(p.mask, p.mask_strides, batch, head, query)) {}

    // They are read apart from `score`, so that a product can hide the wait.
    struct Values {
        float bias;
        bool is_kept;

        INLINE float score(const Attention &p, float product) const {
            float scaled = product * p.scale;
            if (p.softcap != 0) scaled = p.softcap * tanhf(scaled / p.softcap);
            return (is_kept ? scaled : p.mask_value) + bias;
        }
    };

    INLINE Values of(const Attention &p, i64 key) const {
        return {p.bias ? widen(bias[key * p.bias_strides[3]]) : 0.0f,
                !p.mask || mask[key * p.mask_strides[3]]};
    }
};

// Turns a row's sums into its results, given the `total` of its weights, exp(score - top).
struct Share {
    float factor;
    bool is_guarded;

    INLINE Share(const Attention &p, i64 head, float top, float total) {
        float fade = 1;
        if (p.sinks) {
            float sink = widen(reinterpret_cast<const T *>(p.sinks)[head * p.sink_stride]);
            float moved = fmaxf(top, sink);
            fade = expf(top - moved);
            total = total * fade + expf(sink - moved);
        }
        // With a total of 0 that is infinite, and each sum is 0, so the results are NaN.
        factor = fade / total;
        is_guarded = total == 0 ? p.guard != GUARD_NONE : is_nan(total) && p.guard == GUARD_NAN;
    }

    INLINE float of(float sum) const { return is_guarded ? 0.0f : sum * factor; }
};
