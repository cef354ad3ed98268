// Ops that find elements by index. One that is out of range raises the fault, and reads as zero.
#include "prelude.cuh"

// Calls `move(picked element, its element of the whole or null)`. There is an index for each
// element if PER_ELEMENT, and else one for each position along the picked axis.
template <class E, bool PER_ELEMENT, class F> INLINE void each_picked(const Indexed &p, F move) {
    EACH_ITEM(p.items) {
        i64 row = item / p.inner, outer = row / p.count;
        i64 index =
            reinterpret_cast<const i64 *>(p.indices)[PER_ELEMENT ? item : row - outer * p.count];
        E *found = nullptr;
        if (resolve(index, p.n, p.fault)) {
            found = reinterpret_cast<E *>(p.whole) + (outer * p.n + index) * p.inner +
                    (item - row * p.inner);
        }
        move(reinterpret_cast<E *>(p.picked)[item], found);
    }
}

template <class E, bool PER_ELEMENT> INLINE void gather(const Indexed &p) {
    each_picked<E, PER_ELEMENT>(p, [](E &picked, E *found) {
        E value = {};
        if (found) value = *found;
        picked = value;
    });
}

template <class E> INLINE void scatter(const Indexed &p) {
    each_picked<E, false>(p, [](E &picked, E *found) {
        if (found) *found = picked;
    });
}

#define WIDTH(bytes, E)                                                                            \
    KERNEL(gather##bytes, Indexed) { gather<E, false>(p); }                                        \
    KERNEL(scatter##bytes, Indexed) { scatter<E>(p); }                                             \
    KERNEL(elements##bytes, Indexed) { gather<E, true>(p); }

using Sixteen = Pack<u32, 4>;

WIDTH(1, u8)
WIDTH(2, u16)
WIDTH(4, u32)
WIDTH(8, u64)
KERNEL(gather16, Indexed) { gather<Sixteen, false>(p); }
KERNEL(scatter16, Indexed) { scatter<Sixteen>(p); }

KERNEL(Ravel, Ravel) {
    EACH_ITEM(p.items) {
        u64 offset = 0;
        ROLLED for (u32 axis = 0; axis < p.rank; axis++) {
            i64 index = reinterpret_cast<const i64 *>(p.indices)[item * p.rank + axis];
            // Nothing is in range of an empty axis.
            i64 size = index < 0 && !p.takes_negative ? 0 : greatest(p.sizes[axis], 0ll);
            offset = resolve(index, size, p.fault) ? offset * size + index : 0;
        }
        reinterpret_cast<u64 *>(p.y)[item] = offset;
    }
}
