// The activations that are ops of their own, and also end a fused product or convolution.
#pragma once
#include "prelude.cuh"

INLINE float gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }

INLINE float gelu_tanh(float x) {
    return 0.5f * x * (1.0f + tanhf(0.79788456f * x * fmaf(0.044715f * x, x, 1.0f)));
}

INLINE float activate(float x, u32 activation) {
    switch (activation) {
    case ACTIVATION_RELU: return greatest(x, 0.0f);
    case ACTIVATION_GELU: return gelu(x);
    case ACTIVATION_GELU_TANH: return gelu_tanh(x);
    default: return x;
    }
}
