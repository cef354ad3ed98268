// The parts of a matrix product that cuBLASLt does not do.
#include "activation.cuh"
#include "map.cuh"

// An output to a thread: for integers, for K = 0, and for whatever cuBLASLt has no algorithm for.
KERNEL(multiply, Multiply) {
    EACH_ITEM(p.batch * p.m * p.n) {
        i64 column = item % p.n, row = item / p.n % p.m, matrix = item / p.n / p.m;
        const T *a =
            reinterpret_cast<const T *>(p.a) + matrix * p.a_strides[0] + row * p.a_strides[1];
        const T *b =
            reinterpret_cast<const T *>(p.b) + matrix * p.b_strides[0] + column * p.b_strides[2];
        W sum = 0;
        for (i64 i = 0; i < p.k; i++)
            sum = plus(sum, times(widen(a[i * p.a_strides[2]]), widen(b[i * p.b_strides[1]])));
        i64 at = matrix * p.y_strides[0] + row * p.y_strides[1] + column;
        if (p.bias) sum = plus(sum, widen(reinterpret_cast<const T *>(p.bias)[column]));
        if (p.residual) sum = plus(sum, widen(reinterpret_cast<const T *>(p.residual)[at]));
        if (p.is_wide) {
            reinterpret_cast<W *>(p.y)[at] = sum;
        } else {
            reinterpret_cast<T *>(p.y)[at] = narrow<T>(sum);
        }
    }
}

#ifdef ELEMENT_IS_FLOAT
// Adds the bias and the residual to float32 sums, applies the activation in `mode`, and rounds
// once.
KERNEL(finish, Map) {
    map<T, f32, Optional<T>, Optional<T>>(p, [&](float sum, float bias, float residual) {
        return activate(sum + bias + residual, p.mode);
    });
}

// Writes `n` rows of weights in full, eight to a thread. `k` is a whole number of blocks.
KERNEL(dequantize, PackedProduct) {
    i64 blocks = p.k >> p.block_shift, per_byte = 8 / p.bits;
    EACH_ITEM(p.n * (p.k / 8)) {
        i64 number = item * 8 >> p.block_shift;
        u32 mask = (1u << p.bits) - 1, zero = 1u << (p.bits - 1);
        if (p.zeros) {
            i64 row = number / blocks, block = number - row * blocks;
            i64 at = row * ((blocks + per_byte - 1) / per_byte) * per_byte + block;
            zero =
                reinterpret_cast<const u8 *>(p.zeros)[at * p.bits / 8] >> (at * p.bits % 8) & mask;
        }
        float scale = widen(reinterpret_cast<const T *>(p.scales)[number]);
        const u8 *bytes = reinterpret_cast<const u8 *>(p.weights) + item * p.bits;
        u64 codes = 0;
        if (p.bits == 4 && p.weights % 4 == 0) codes = *reinterpret_cast<const u32 *>(bytes);
        else ROLLED for (u32 i = 0; i < p.bits; i++) codes |= u64(bytes[i]) << 8 * i;
        UNROLL for (int first = 0; first < 8; first += PACK) {
            Pack<T, PACK> pack;
            UNROLL for (int j = 0; j < PACK; j++, codes >>= p.bits)
                pack.at[j] = narrow<T>(float(i32(codes & mask) - i32(zero)) * scale);
            reinterpret_cast<Pack<T, PACK> *>(p.y)[(item * 8 + first) / PACK] = pack;
        }
    }
}
#endif
