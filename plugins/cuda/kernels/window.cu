// Ops that slide a window over three spatial axes: pooling, and both ways of convolving.
#include "activation.cuh"

// Where the window of one output position starts on each axis, which may be in the padding.
struct Corner {
    i64 at[3];
};

INLINE Corner corner_of(const Window &w, i64 position) {
    Corner corner;
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        i64 rest = axis ? position / w.output[axis] : 0;
        corner.at[axis] = (position - rest * w.output[axis]) * w.stride[axis] - w.before[axis];
        position = rest;
    }
    return corner;
}

// Calls `visit(is_inside, offset in the plane)` for each tap, in the order of a filter's weights.
template <class F> INLINE void each_tap(const Window &w, Corner corner, F visit) {
    ROLLED for (i64 i = 0, z = corner.at[0]; i < w.taps[0]; i++, z += w.dilation[0]) {
        ROLLED for (i64 j = 0, y = corner.at[1]; j < w.taps[1]; j++, y += w.dilation[1]) {
            bool has_row = u64(z) < u64(w.input[0]) && u64(y) < u64(w.input[1]);
            i64 row = (z * w.input[1] + y) * w.input[2];
            ROLLED for (i64 k = 0, x = corner.at[2]; k < w.taps[2]; k++, x += w.dilation[2]) {
                visit(has_row && u64(x) < u64(w.input[2]), row + x);
            }
        }
    }
}

// Calls `pool(plane, corner)` for each output.
template <class F> INLINE void each_output(const Pool &p, F pool) {
    const Window &w = p.window;
    EACH_ITEM(p.items) {
        i64 plane = item / w.output_size;
        const T *x = reinterpret_cast<const T *>(p.x) + plane * w.input_size;
        reinterpret_cast<T *>(p.y)[item] =
            narrow<T>(pool(x, corner_of(w, item - plane * w.output_size)));
    }
}

KERNEL(MaxPool, Pool) {
    each_output(p, [&](const T *x, Corner corner) {
        float top = lowest();
        each_tap(p.window, corner, [&](bool is_inside, i64 at) {
            if (is_inside) top = greatest(top, widen(x[at]));
        });
        return top;
    });
}

KERNEL(AveragePool, Pool) {
    const Window &w = p.window;
    each_output(p, [&](const T *x, Corner corner) {
        float sum = 0;
        i64 count = 0;
        each_tap(w, corner, [&](bool is_inside, i64 at) {
            if (is_inside) sum += widen(x[at]), count++;
        });
        if (p.counts_padding) {
            // Taps that hang over the padded end never count.
            count = 1;
            UNROLL for (int axis = 0; axis < 3; axis++) {
                i64 room = w.input[axis] + w.after[axis] - corner.at[axis];
                count *= least(w.taps[axis], (room + w.dilation[axis] - 1) / w.dilation[axis]);
            }
        }
        return sum / float(count);
    });
}

// Lays the windows out as a matrix with a row for each channel and tap, and a column for each
// image and output position. Columns from `columns` up to `pitch` are zero.
KERNEL(unfold, Unfold) {
    const Window &w = p.window;
    EACH_ITEM(p.channels * p.pitch) {
        i64 channel = item / p.pitch, column = item - channel * p.pitch,
            image = column / w.output_size;
        const T *x =
            reinterpret_cast<const T *>(p.x) + (image * p.channels + channel) * w.input_size;
        T *y = reinterpret_cast<T *>(p.y) + channel * w.tap_count * p.pitch + column;
        each_tap(w, corner_of(w, column - image * w.output_size), [&](bool is_inside, i64 at) {
            *y = is_inside && column < p.columns ? x[at] : T();
            y += p.pitch;
        });
    }
}

// An output to a thread, for groups with too few filters to make a matrix product worth while.
KERNEL(convolve, Convolve) {
    const Window &w = p.window;
    EACH_ITEM(p.items) {
        i64 plane = item / w.output_size, filter = plane % p.filters;
        Corner corner = corner_of(w, item - plane * w.output_size);
        // Counting groups through all images gives the first channel that this filter sees.
        const T *x = reinterpret_cast<const T *>(p.x) +
                     plane / p.group_filters * p.group_channels * w.input_size;
        const T *weight =
            reinterpret_cast<const T *>(p.weights) + filter * p.group_channels * w.tap_count;
        float sum = 0;
        for (i64 channel = 0; channel < p.group_channels; channel++, x += w.input_size) {
            each_tap(w, corner, [&](bool is_inside, i64 at) {
                sum += widen(*weight++) * (is_inside ? widen(x[at]) : 0.0f);
            });
        }
        if (p.bias) sum += widen(reinterpret_cast<const T *>(p.bias)[filter]);
        if (p.residual) sum += widen(reinterpret_cast<const T *>(p.residual)[item]);
        reinterpret_cast<T *>(p.y)[item] = narrow<T>(activate(sum, p.activation));
    }
}
