// Copies and choices. They only move bits, and so depend on nothing of a dtype but its width.
#include "map.cuh"

// Copies tiles of the first two axes through shared memory, for an input whose unit stride is on
// the second. Both its reads and its writes are then of neighbouring elements.
template <class E> INLINE void transpose(const Map &p) {
    // The spare column spreads a column of the tile over all the banks.
    __shared__ E tile[TILE][TILE + 1];
    u32 width = p.sizes[0].size, height = p.sizes[1].size;
    u32 across = (width + TILE - 1) / TILE, down = (height + TILE - 1) / TILE;
    u32 left = blockIdx.x % across * TILE, top = blockIdx.x / across % down * TILE;
    i32 corner[2];
    locate(p, (blockIdx.x / across / down * height + top) * width + left, corner);
    const E *x = reinterpret_cast<const E *>(p.addresses[1]) + corner[1];
    E *y = reinterpret_cast<E *>(p.addresses[0]) + corner[0];
    i32 lane = threadIdx.x % TILE, first = threadIdx.x / TILE;
    UNROLL for (u32 step = 0; step < TILE; step += BLOCK / TILE) {
        i32 column = first + step;
        if (left + column < width && top + lane < height)
            tile[column][lane] = x[column * p.strides[0][1] + lane];
    }
    __syncthreads();
    UNROLL for (u32 step = 0; step < TILE; step += BLOCK / TILE) {
        i32 row = first + step;
        if (left + lane < width && top + row < height)
            y[row * p.strides[1][0] + lane] = tile[lane][row];
    }
}

#define WIDTH(bytes, E)                                                                            \
    KERNEL(copy##bytes, Map) {                                                                     \
        map<E, E>(p, [](E x) { return x; });                                                      \
    }                                                                                              \
    KERNEL(transpose##bytes, Map) { transpose<E>(p); }                                             \
    KERNEL(where##bytes, Map) {                                                                    \
        map<E, boolean, E, E>(p, [](bool condition, E a, E b) { return condition ? a : b; });     \
    }

KERNEL(clear, Map) {
    map<u8>(p, [] { return u8(0); });
}

// Makes a pixel of three 16-bit channels one of four, whose last is zero.
KERNEL(pad_channels, Map) {
    map<u64, u16, u16, u16>(p, [](u64 a, u64 b, u64 c) { return a | b << 16 | c << 32; });
}

WIDTH(1, u8)
WIDTH(2, u16)
WIDTH(4, u32)
WIDTH(8, u64)
