// RotaryEmbedding. A thread turns COUNT pairs, or copies COUNT of the elements after them.
#include "prelude.cuh"

template <int COUNT> INLINE void rotate(const Rotate &p) {
    using Some = Pack<T, COUNT>;
    i64 slots = (p.width - p.pairs) / COUNT;
    EACH_ITEM(p.rows * slots) {
        i64 row = item / slots, at = (item - row * slots) * COUNT;
        i64 outer = row / p.positions, position = row - outer * p.positions,
            batch = outer / p.heads;
        const T *x = reinterpret_cast<const T *>(p.x) + batch * p.x_strides[0] +
                     (outer - batch * p.heads) * p.x_strides[1] + position * p.x_strides[2];
        auto read = [&](i64 i) { return *reinterpret_cast<const Some *>(x + i * p.x_strides[3]); };
        auto write = [&](i64 i, Some some) {
            *reinterpret_cast<Some *>(reinterpret_cast<T *>(p.y) + row * p.width + i) = some;
        };
        if (at >= p.pairs) {
            write(p.pairs + at, read(p.pairs + at));
            continue;
        }
        auto angles = [&](u64 address, const i64 *strides) {
            return *reinterpret_cast<const Some *>(reinterpret_cast<const T *>(address) +
                                                   batch * strides[0] + position * strides[1] +
                                                   at * strides[2]);
        };
        i64 first = p.is_interleaved ? 2 * at : at;
        i64 second = first + (p.is_interleaved ? COUNT : p.pairs);
        Some cos = angles(p.cos, p.cos_strides), sin = angles(p.sin, p.sin_strides);
        Some both[2] = {read(first), read(second)};
        auto turn = [&](int j, T &a, T &b) {
            float c = widen(cos.at[j]), s = widen(sin.at[j]), u = widen(a), v = widen(b);
            a = narrow<T>(u * c - v * s), b = narrow<T>(v * c + u * s);
        };
        auto element = [&](int i) -> T & { return both[i / COUNT].at[i % COUNT]; };
        if (p.is_interleaved) {
            UNROLL for (int j = 0; j < COUNT; j++) turn(j, element(2 * j), element(2 * j + 1));
        } else {
            UNROLL for (int j = 0; j < COUNT; j++) turn(j, element(j), element(COUNT + j));
        }
        write(first, both[0]);
        write(second, both[1]);
    }
}

KERNEL(rotate_packs, Rotate) { rotate<PACK>(p); }
KERNEL(rotate, Rotate) { rotate<1>(p); }
