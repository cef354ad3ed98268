// Depthwise convolution of channels-last tensors, with weights that lie as [taps, channels]. A
// thread takes a pack of channels at RUN neighbouring positions, and TAPS of a row's taps at a
// time.
#include "activation.cuh"

using Channels = Pack<T, PACK>;

// With a STRIDE of 0, the stride and the dilation may be any. Otherwise the dilation is 1, and the
// positions share their inputs. The grid is of packs, runs, rows and slices; images follow.
template <int TAPS, int STRIDE> INLINE void convolve(const Strips &p) {
    const Convolve &layer = p.layer;
    const Window &w = layer.window;
    u32 image = blockIdx.x * blockDim.x + threadIdx.x, at[4];
    if (image >= p.items) return;
    UNROLL for (int axis = 0; axis < 4; axis++) {
        u32 rest = quotient(image, p.grid[axis]);
        at[axis] = image - rest * p.grid[axis].size, image = rest;
    }
    const i32 packs = p.grid[0].size, column = at[1] * RUN, taps = w.taps[2];
    const i32 stride = STRIDE ? STRIDE : w.stride[2], dilation = STRIDE ? 1 : w.dilation[2];
    auto channels = [&](u64 address) { return reinterpret_cast<Channels *>(address) + at[0]; };
    auto read = [](const Channels *from, bool is_inside, float(&values)[PACK]) {
        Channels pack = {};
        if (is_inside) pack = *from;
        UNROLL for (int c = 0; c < PACK; c++) values[c] = widen(pack.at[c]);
    };

    float sums[RUN][PACK] = {};
    const Channels *weights = channels(layer.weights);
    const Channels *x = channels(layer.x) + image * w.input_size * packs;
    ROLLED for (i32 i = 0; i < w.taps[0]; i++) {
        ROLLED for (i32 j = 0; j < w.taps[1]; j++, weights += i64(taps) * packs) {
            i32 slice = at[3] * i32(w.stride[0]) + i * i32(w.dilation[0]) - i32(w.before[0]);
            i32 row = at[2] * i32(w.stride[1]) + j * i32(w.dilation[1]) - i32(w.before[1]);
            bool has_row = u32(slice) < w.input[0] && u32(row) < w.input[1];
            const Channels *line = x + (slice * w.input[1] + row) * w.input[2] * packs;
            ROLLED for (i32 first = 0; first < taps; first += TAPS) {
                float factors[TAPS][PACK];
                UNROLL for (int t = 0; t < TAPS; t++)
                    read(weights + i64(first + t) * packs, first + t < taps, factors[t]);
                i32 left = column * stride + first * dilation - i32(w.before[2]);
                constexpr int STEP = STRIDE ? STRIDE : 1;
                UNROLL for (int k = 0; k < (RUN - 1) * STEP + TAPS; k++) {
                    i32 source = left + k * (STRIDE ? 1 : stride);
                    float values[PACK];
                    read(line + i64(source) * packs, has_row && u32(source) < w.input[2], values);
                    UNROLL for (int r = 0; r < RUN; r++) {
                        int t = k - r * STEP;
                        if (t < 0 || t >= TAPS || first + t >= taps) continue;
                        UNROLL for (int c = 0; c < PACK; c++)
                            sums[r][c] = fmaf(values[c], factors[t][c], sums[r][c]);
                    }
                }
            }
        }
    }

    float bias[PACK];
    read(channels(layer.bias), layer.bias, bias);
    i64 line = ((image * w.output[0] + at[3]) * w.output[1] + at[2]) * w.output[2];
    UNROLL for (int r = 0; r < RUN; r++) {
        if (column + r >= w.output[2]) return;
        i64 offset = (line + column + r) * packs;
        float residual[PACK];
        read(channels(layer.residual) + offset, layer.residual, residual);
        Channels y;
        UNROLL for (int c = 0; c < PACK; c++) {
            float sum = sums[r][c] + bias[c] + residual[c];
            y.at[c] = narrow<T>(layer.activation == ACTIVATION_RELU ? greatest(sum, 0.0f) : sum);
        }
        channels(layer.y)[offset] = y;
    }
}

KERNEL(taps3_by1, Strips) { convolve<3, 1>(p); }
KERNEL(taps4_by1, Strips) { convolve<4, 1>(p); }
KERNEL(taps3_by2, Strips) { convolve<3, 2>(p); }
KERNEL(any_steps, Strips) { convolve<1, 0>(p); }
