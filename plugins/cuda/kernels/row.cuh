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
// read again in each pass. A RAGGED row starts or ends between two aligned packs. Its threads, of
// which there are at least COUNT, each take up to one element before the packs and one after them.
template <int COUNT, bool HELD, bool RAGGED> struct Row {
    using Index = typename IndexOf<HELD>::Type;
    static constexpr bool IS_HELD = HELD;
    static constexpr int SLOTS = !HELD ? 1 : COUNT > 1 ? HELD_IN_PACKS / COUNT : HELD_SINGLY;
    static constexpr int EDGES = RAGGED ? 2 : 0, AHEAD = 4;

    const T *x;
    T *y;
    i64 step;
    // This thread's packs are `stride` apart, from `first` up to `end`.
    Index first, stride, end;
    u32 lanes;
    float held[SLOTS][COUNT];
    Index edge_at[2];
    bool has_edge[2];
    float edge[2][1];

    INLINE explicit Row(const Rows &p) {
        lanes = p.lanes;
        step = COUNT > 1 ? 1 : p.inner;
        i64 number = group_of(lanes), outer = number / step;
        i64 origin = outer * p.n * step + (number - outer * step);
        x = reinterpret_cast<const T *>(p.x) + origin;
        y = reinterpret_cast<T *>(p.y) + origin;
        u32 lane = lane_of(lanes);
        first = lane * COUNT;
        stride = lanes * COUNT;
        // A group past the last row still has to take part in the block's sums.
        end = number < p.rows ? p.n : 0;
        if constexpr (RAGGED) {
            Index n = end, head = least<Index>(n, -(u64(x) / sizeof(T)) % COUNT);
            first += head;
            end -= (n - head) % COUNT;
            edge_at[0] = lane, has_edge[0] = lane < head;
            edge_at[1] = end + lane, has_edge[1] = end + lane < n;
            UNROLL for (int side = 0; side < EDGES; side++) {
                edge[side][0] = has_edge[side] ? widen(x[edge_at[side]]) : 0.0f;
            }
        }
        if (HELD) {
            UNROLL for (int slot = 0; slot < SLOTS; slot++) {
                Index at = first + slot * stride;
                UNROLL for (int j = 0; j < COUNT; j++) held[slot][j] = 0;
                if (at < end) read(x + at * step, held[slot]);
            }
        }
    }

    template <int WIDTH> static INLINE void read(const T *from, float (&values)[WIDTH]) {
        Pack<T, WIDTH> pack = *reinterpret_cast<const Pack<T, WIDTH> *>(from);
        UNROLL for (int j = 0; j < WIDTH; j++) values[j] = widen(pack.at[j]);
    }

    // Reads from a vector that all rows share, and whose packs a ragged row is out of step with.
    template <int WIDTH> static INLINE void read_common(const T *from, float (&values)[WIDTH]) {
        if constexpr (RAGGED) {
            UNROLL for (int j = 0; j < WIDTH; j++) values[j] = widen(from[j]);
        } else {
            read(from, values);
        }
    }

    // Calls `visit(values, position)` for this thread's share. Changes last only in a held row.
    template <class F> INLINE void each(F visit) {
        if constexpr (HELD) {
            UNROLL for (int slot = 0; slot < SLOTS; slot++) {
                if (first + slot * stride < end) visit(held[slot], first + slot * stride);
            }
        } else {
            // Several loads are in flight at once, or the memory would idle.
            for (Index at = first; at < end; at += AHEAD * stride) {
                Pack<T, COUNT> packs[AHEAD] = {};
                UNROLL for (int i = 0; i < AHEAD; i++) {
                    if (at + i * stride < end)
                        packs[i] =
                            *reinterpret_cast<const Pack<T, COUNT> *>(x + (at + i * stride) * step);
                }
                UNROLL for (int i = 0; i < AHEAD; i++) {
                    UNROLL for (int j = 0; j < COUNT; j++) held[0][j] = widen(packs[i].at[j]);
                    if (at + i * stride < end) visit(held[0], at + i * stride);
                }
            }
        }
        if constexpr (RAGGED) {
            UNROLL for (int side = 0; side < EDGES; side++) {
                float copy[1] = {edge[side][0]};
                if (has_edge[side]) visit(HELD ? edge[side] : copy, edge_at[side]);
            }
        }
    }

    // Combines `term(value)` over the whole row.
    template <class G, class F> INLINE float fold(float total, G combine, F term) {
        each([&](auto &values, Index) {
            UNROLL for (float &value : values) total = combine(total, term(value));
        });
        return across(total, lanes, combine);
    }

    template <class F> INLINE float sum(F term) {
        return fold(0.0f, [](float a, float b) { return a + b; }, term);
    }

    // Stores each thread's values once `finish(values, position)` has changed them.
    template <class F> INLINE void write(F finish) {
        each([&](auto &values, Index at) {
            constexpr int WIDTH = sizeof values / sizeof(float);
            finish(values, at);
            Pack<T, WIDTH> pack;
            UNROLL for (int j = 0; j < WIDTH; j++) pack.at[j] = narrow<T>(values[j]);
            *reinterpret_cast<Pack<T, WIDTH> *>(y + at * step) = pack;
        });
    }
};

// Unless it is told that one block to a multiprocessor will do, the compiler spills the row.
#define ROW_KERNEL(name, function, ...)                                                            \
    BOUNDED_KERNEL(name, Rows, LARGEST_BLOCK, 1) { function<Row<__VA_ARGS__>>(p); }

#define ROW_KERNELS(function)                                                                      \
    ROW_KERNEL(rows_held_packs, function, PACK, true, false)                                       \
    ROW_KERNEL(rows_held_ragged, function, PACK, true, true)                                       \
    ROW_KERNEL(rows_held, function, 1, true, false)                                                \
    ROW_KERNEL(rows_packs, function, PACK, false, false)                                           \
    ROW_KERNEL(rows_ragged, function, PACK, false, true)                                           \
    ROW_KERNEL(rows, function, 1, false, false)
