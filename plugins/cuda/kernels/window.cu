// Ops that slide a window over three spatial axes: pooling, and unfolding for a convolution.
#include "window.cuh"

// Calls `pool(plane, corner, results)` for each output, of tensors that lie as [planes, spatial..,
// inner]. A thread takes COUNT along the last axis, and `plane` gives those at an offset.
template <int COUNT, class F> INLINE void each_output(const Pool &p, F pool) {
    using Some = Pack<T, COUNT>;
    const Window &w = p.window;
    i64 inner = p.inner / COUNT;
    EACH_ITEM(p.items / COUNT) {
        i64 position = item / inner, plane = position / w.output_size;
        const Some *x = reinterpret_cast<const Some *>(p.x) + plane * w.input_size * inner +
                        (item - position * inner);
        float results[COUNT];
        pool([&](i64 at) { return x[at * inner]; }, corner_of(w, position - plane * w.output_size),
             results);
        Some y;
        UNROLL for (int j = 0; j < COUNT; j++) y.at[j] = narrow<T>(results[j]);
        reinterpret_cast<Some *>(p.y)[item] = y;
    }
}

template <int COUNT> INLINE void greatest_of_windows(const Pool &p) {
    each_output<COUNT>(p, [&](auto plane, Corner corner, float(&tops)[COUNT]) {
        UNROLL for (float &top : tops) top = lowest();
        each_tap(p.window, corner, [&](bool is_inside, i64 at) {
            if (!is_inside) return;
            auto x = plane(at);
            UNROLL for (int j = 0; j < COUNT; j++) tops[j] = greatest(tops[j], widen(x.at[j]));
        });
    });
}

template <int COUNT> INLINE void means_of_windows(const Pool &p) {
    const Window &w = p.window;
    each_output<COUNT>(p, [&](auto plane, Corner corner, float(&sums)[COUNT]) {
        UNROLL for (float &sum : sums) sum = 0;
        i64 count = 0;
        each_tap(w, corner, [&](bool is_inside, i64 at) {
            if (!is_inside) return;
            auto x = plane(at);
            UNROLL for (int j = 0; j < COUNT; j++) sums[j] += widen(x.at[j]);
            count++;
        });
        if (p.counts_padding) {
            // Taps that hang over the padded end never count.
            count = 1;
            UNROLL for (int axis = 0; axis < 3; axis++) {
                i64 room = w.input[axis] + w.after[axis] - corner.at[axis];
                count *= least(w.taps[axis], (room + w.dilation[axis] - 1) / w.dilation[axis]);
            }
        }
        UNROLL for (float &sum : sums) sum /= float(count);
    });
}

KERNEL(MaxPool, Pool) { greatest_of_windows<1>(p); }
KERNEL(MaxPool_in_packs, Pool) { greatest_of_windows<PACK>(p); }
KERNEL(AveragePool, Pool) { means_of_windows<1>(p); }
KERNEL(AveragePool_in_packs, Pool) { means_of_windows<PACK>(p); }

// Lays the windows out as a matrix with a row for each channel and tap, and a column for each
// image and output position from `first` on. Columns from `columns` up to `pitch` are zero.
KERNEL(unfold, Unfold) {
    const Window &w = p.window;
    EACH_ITEM(p.channels * p.pitch) {
        i64 channel = item / p.pitch, column = item - channel * p.pitch,
            image = column / w.output_size;
        const T *x =
            reinterpret_cast<const T *>(p.x) + (image * p.channels + channel) * w.input_size;
        T *y = reinterpret_cast<T *>(p.y) + channel * w.tap_count * p.pitch + column;
        Corner corner = corner_of(w, p.first + column - image * w.output_size);
        each_tap(w, corner, [&](bool is_inside, i64 at) {
            *y = is_inside && column < p.columns ? x[at] : T();
            y += p.pitch;
        });
    }
}
