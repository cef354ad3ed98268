// Applies a function to each element of some strided inputs. The launcher cuts the work so
// that every index and offset fits in 31 bits.
#pragma once
#include "prelude.cuh"

// Where the element with this row-major index lies in each of the first N operands.
template <int N> INLINE void locate(const Map &p, u32 index, i32 (&offsets)[N]) {
    UNROLL for (int k = 0; k < N; k++) offsets[k] = 0;
    u32 axis = 0;
    ROLLED for (; axis + 1 < p.rank; axis++) {
        u32 rest = quotient(index, p.sizes[axis]);
        i32 position = index - rest * p.sizes[axis].size;
        UNROLL for (int k = 0; k < N; k++) offsets[k] += position * p.strides[axis][k];
        index = rest;
    }
    UNROLL for (int k = 0; k < N; k++) offsets[k] += i32(index) * p.strides[axis][k];
}

// An input whose address may be 0, and which then reads as zeros.
template <class E> struct Optional {
    E value;
};
template <class E> INLINE Wide<E> widen(Optional<E> given) { return widen(given.value); }

template <class E> INLINE bool is_absent(const E *) { return false; }
template <class E> INLINE bool is_absent(const Optional<E> *address) { return !address; }

template <int COUNT, class E> INLINE Pack<E, COUNT> fetch(const Map &p, int operand, i32 offset) {
    const E *base = reinterpret_cast<const E *>(p.addresses[operand]);
    Pack<E, COUNT> pack = {};
    if (is_absent(base)) return pack;
    if (COUNT > 1 && p.strides[0][operand] != 0) {
        return *reinterpret_cast<const Pack<E, COUNT> *>(base + offset);
    }
    E repeated = base[offset];
    UNROLL for (int j = 0; j < COUNT; j++) pack.at[j] = repeated;
    return pack;
}

template <int... I> struct Numbers {};
template <int N, int... I> struct Upto : Upto<N - 1, N, I...> {};
template <int... I> struct Upto<0, I...> : Numbers<I...> {};

template <int COUNT, class Y, class F, class... X>
INLINE void store(const Map &p, i32 offset, F function, const Pack<X, COUNT> &...x) {
    Pack<Y, COUNT> y;
    UNROLL for (int j = 0; j < COUNT; j++) y.at[j] = narrow<Y>(function(widen(x.at[j])...));
    *reinterpret_cast<Pack<Y, COUNT> *>(reinterpret_cast<Y *>(p.addresses[0]) + offset) = y;
}

template <class... E> __device__ constexpr int widest() {
    int bytes = 0;
    ((bytes = int(sizeof(E)) > bytes ? int(sizeof(E)) : bytes), ...);
    return bytes;
}

// The first `packs` threads take 16 bytes of the widest operand each, and the rest one element.
template <class Y, class... X, class F, int... I>
INLINE void map_operands(const Map &p, F function, Numbers<I...>) {
    constexpr int COUNT = 16 / widest<Y, X...>();
    u32 item = blockIdx.x * blockDim.x + threadIdx.x;
    if (item >= p.items) return;
    bool packed = item < p.packs;
    i32 offsets[1 + sizeof...(X)];
    locate(p, packed ? item * COUNT : item + p.packs * (COUNT - 1), offsets);
    if (packed) {
        store<COUNT, Y>(p, offsets[0], function, fetch<COUNT, X>(p, I, offsets[I])...);
    } else {
        store<1, Y>(p, offsets[0], function, fetch<1, X>(p, I, offsets[I])...);
    }
}

// The function takes inputs of the types X, widened, and its result is narrowed to Y.
template <class Y, class... X, class F> INLINE void map(const Map &p, F function) {
    map_operands<Y, X...>(p, function, Upto<sizeof...(X)>());
}
