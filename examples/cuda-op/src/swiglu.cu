// The layout is that of `Arguments` in lib.rs.
struct Arguments {
    const float *gate;
    const float *up;
    float *y;
    unsigned long long count;
};

extern "C" __global__ void swiglu(Arguments p) {
    unsigned long long first = 1ull * blockIdx.x * blockDim.x + threadIdx.x;
    for (unsigned long long i = first; i < p.count; i += 1ull * gridDim.x * blockDim.x) {
        p.y[i] = p.gate[i] / (1.0f + expf(-p.gate[i])) * p.up[i];
    }
}
