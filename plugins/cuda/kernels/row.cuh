// One row of [outer, n, inner] along n, shared by a group of threads that pass over it several
// times.
#pragma once
#include "lanes.cuh"

template <bool SHORT> struct IndexOf {
    using Type = i64;
};
template <> struct IndexOf<true> {
    using Type = u32;
};

// A thread takes COUNT neighbours at a time. A HELD row is read once, into registers; another is
// read again in each pass.
template <int COUNT, bool HELD> struct Row {
    using Index = typename IndexOf<HELD>::Type;
    using Values = float[COUNT];
    using Packed = Pack<T, COUNT>;
    static constexpr bool IS_HELD = HELD;
    static constexpr int WIDTH = COUNT, SLOTS = !HELD       ? 1
                                                : COUNT > 1 ? HELD_IN_PACKS / COUNT
                                                            : HELD_SINGLY;

    const T *x;
    T *y;
    i64 step;
    Index first, stride, n;
    u32 lanes;
    Values held[SLOTS];

    INLINE explicit Row(const Rows &p) {
        lanes = p.lanes;
        step = COUNT > 1 ? 1 : p.inner;
        i64 number = group_of(lanes), outer = number / step;
        i64 origin = outer * p.n * step + (number - outer * step);
        x = reinterpret_cast<const T *>(p.x) + origin;
        y = reinterpret_cast<T *>(p.y) + origin;
        first = lane_of(lanes) * COUNT;
        stride = lanes * COUNT;
        // A group past the last row still has to take part in the block's sums.
        n = number < p.rows ? p.n : 0;
        if (HELD) {
            UNROLL for (int slot = 0; slot < SLOTS; slot++) {
                Index at = first + slot * stride;
                UNROLL for (int j = 0; j < COUNT; j++) held[slot][j] = 0;
                if (at < n) read(x + at * step, held[slot]);
            }
        }
    }

    static INLINE void read(const T *from, Values &values) {
        Packed pack = *reinterpret_cast<const Packed *>(from);
        UNROLL for (int j = 0; j < COUNT; j++) values[j] = widen(pack.at[j]);
    }

    // Calls `visit(values, position)` for this thread's share. Changes last only in a held row.
    template <class F> INLINE void each(F visit) {
        if constexpr (HELD) {
            UNROLL for (int slot = 0; slot < SLOTS; slot++) {
                if (first + slot * stride < n) visit(held[slot], first + slot * stride);
            }
        } else {
            for (Index at = first; at < n; at += stride) {
                read(x + at * step, held[0]);
                visit(held[0], at);
            }
        }
    }

    // Combines `term(value)` over the whole row.
    template <class G, class F> INLINE float fold(float total, G combine, F term) {
        each([&](Values &values, Index) {
            UNROLL for (int j = 0; j < COUNT; j++) total = combine(total, term(values[j]));
        });
        return across(total, lanes, combine);
    }

    template <class F> INLINE float sum(F term) {
        return fold(0.0f, [](float a, float b) { return a + b; }, term);
    }

    // Stores each thread's values once `finish(values, position)` has changed them.
    template <class F> INLINE void write(F finish) {
        each([&](Values &values, Index at) {
            finish(values, at);
            Packed pack;
            UNROLL for (int j = 0; j < COUNT; j++) pack.at[j] = narrow<T>(values[j]);
            *reinterpret_cast<Packed *>(y + at * step) = pack;
        });
    }
};

// Unless it is told that one block to a multiprocessor will do, the compiler spills the row.
#define ROW_KERNEL(name, function, COUNT, HELD)                                                    \
    BOUNDED_KERNEL(name, Rows, LARGEST_BLOCK, 1) { function<Row<COUNT, HELD>>(p); }

#define ROW_KERNELS(function)                                                                      \
    ROW_KERNEL(rows_held_packs, function, PACK, true)                                              \
    ROW_KERNEL(rows_held, function, 1, true)                                                       \
    ROW_KERNEL(rows_packs, function, PACK, false)                                                  \
    ROW_KERNEL(rows, function, 1, false)
