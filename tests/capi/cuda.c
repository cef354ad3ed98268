// DLPack on CUDA, as another library that uses the driver. On the driver's test double, a stream
// does nothing until something waits for it, and a use of freed memory is reported.

#include "check.h"

#include <cuda.h>
#include <dlpack_abi.h>

#define CU(call) CHECK((call) == CUDA_SUCCESS)

static plugbay_runtime *runtime;
static plugbay_device *gpu;
static int deletions;

static CUstream new_stream(void) {
    CUstream stream;
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

static void delete_import(DLManagedTensorVersioned *self) {
    CU(cuMemFree((CUdeviceptr)self->dl_tensor.data));
    free(self), deletions++;
}

// The floats 0 to 7 after `skew` bytes, viewed as [[2, 5], [1, 4]]. Their upload is only queued.
static DLManagedTensorVersioned *produce(size_t skew) {
    static int64_t shape[] = {2, 2}, strides[] = {-1, 3};
    const float values[] = {0, 1, 2, 3, 4, 5, 6, 7};
    CUdeviceptr data;
    CUevent written;
    int32_t type, id;
    int64_t consumer;
    const CUstream own = new_stream();
    CU(cuMemAlloc(&data, skew + sizeof values));
    CU(cuMemcpyHtoDAsync(data + skew, values, sizeof values, own));
    OK(plugbay_device_dlpack(gpu, &type, &id, &consumer));
    CHECK(type == kDLCUDA && id == 1 && consumer > 2);
    CU(cuEventCreate(&written, CU_EVENT_DISABLE_TIMING));
    CU(cuEventRecord(written, own));
    CU(cuStreamWaitEvent((CUstream)consumer, written, 0));
    CU(cuEventDestroy(written));
    CU(cuStreamDestroy(own));

    DLManagedTensorVersioned *managed = malloc(sizeof *managed);
    const DLTensor tensor = {(void *)data, {kDLCUDA, 1}, 2, {kDLFloat, 32, 1},
                             shape, strides, skew + 8};
    *managed = (DLManagedTensorVersioned){{1, 0}, NULL, delete_import, 0, tensor};
    deletions = 0;
    return managed;
}

static void import_and_add(size_t skew, uint32_t flags) {
    plugbay_tensor *tensor;
    plugbay_device *other;
    OK(plugbay_device_new_stream(gpu, &other));
    OK(plugbay_tensor_from_dlpack(gpu, produce(skew), flags, &tensor));
    CHECK(deletions == (flags != PLUGBAY_DLPACK_NEVER_COPY));
    // The producer knows nothing of this stream.
    plugbay_tensor *sum = binary(other, "Add", tensor, tensor);
    plugbay_tensor_free(tensor);
    HOLDS(sum, 4, 10, 2, 8);
    plugbay_tensor_free(sum);
    plugbay_device_free(other);
    OK(plugbay_device_synchronize(gpu));
    CHECK(deletions == 1);
}

static void import(void) {
    import_and_add(0, PLUGBAY_DLPACK_NEVER_COPY);
    import_and_add(0, PLUGBAY_DLPACK_ALWAYS_COPY);
    import_and_add(1, 0);

    plugbay_tensor *tensor;
    DLManagedTensorVersioned *in = produce(0), *out;
    const char *address = (char *)in->dl_tensor.data + 8;
    OK(plugbay_tensor_from_dlpack(gpu, in, 0, &tensor));
    OK(plugbay_tensor_to_dlpack(tensor, 0, 0, &out));
    CHECK((char *)out->dl_tensor.data + out->dl_tensor.byte_offset == address);
    out->deleter(out);
    plugbay_tensor *sum = binary(gpu, "Add", tensor, tensor);
    plugbay_tensor_free(tensor);
    CHECK(deletions == 0);
    OK(plugbay_device_synchronize(gpu));
    CHECK(deletions == 1);
    plugbay_tensor_free(sum);
}

static void refusals(void) {
    plugbay_tensor *tensor = gathered_out_of_range(gpu);
    DLManagedTensorVersioned *out;
    FAILS(plugbay_tensor_to_dlpack(tensor, 0, -1, &out), OUT_OF_RANGE, "Gather");
    FAILS(plugbay_tensor_to_dlpack(tensor, 0, -2, &out), INVALID_ARGUMENT, "-2 is not a stream");
    plugbay_tensor_free(tensor);

    plugbay_device *first = opened(runtime, "cuda:0");
    DLManagedTensorVersioned *in = produce(0);
    OK(plugbay_device_synchronize(gpu));
    FAILS(plugbay_tensor_from_dlpack(first, in, 0, &tensor), FAILED_PRECONDITION, "on cuda:1");
    CHECK(deletions == 1);
    plugbay_device_free(first);

    tensor = vector(gpu, FLOATS(1, 2));
    const uint32_t impossible = PLUGBAY_DLPACK_TO_CPU | PLUGBAY_DLPACK_NEVER_COPY;
    FAILS(plugbay_tensor_to_dlpack(tensor, impossible, 0, &out), FAILED_PRECONDITION, "allow a copy");
    OK(plugbay_tensor_to_dlpack(tensor, PLUGBAY_DLPACK_TO_CPU, 0, &out));
    CHECK(out->dl_tensor.device.device_type == kDLCPU && ((float *)out->dl_tensor.data)[1] == 2);
    out->deleter(out);
    plugbay_tensor_free(tensor);
}

// Exports a sum that is only queued, queues a read of it on `reader`, and lets go before that has
// run. The runtime then computes into the same memory. Says whether the read saw the sum.
static int reads_the_sum(int64_t named, CUstream reader) {
    float found[2];
    DLManagedTensorVersioned *out, *next;
    plugbay_tensor *x = vector(gpu, FLOATS(1, 5)), *sum = binary(gpu, "Add", x, x);
    OK(plugbay_tensor_to_dlpack(sum, PLUGBAY_DLPACK_NEVER_COPY, named, &out));
    plugbay_tensor_free(sum);
    CHECK(out->dl_tensor.device.device_type == kDLCUDA && out->dl_tensor.device.device_id == 1);
    void *address = out->dl_tensor.data;
    CU(cuMemcpyDtoHAsync(found, (CUdeviceptr)address, sizeof found, reader));
    out->deleter(out);

    plugbay_tensor *square = binary(gpu, "Mul", x, x);
    OK(plugbay_tensor_to_dlpack(square, 0, -1, &next));
    CHECK(next->dl_tensor.data == address);
    next->deleter(next);
    HOLDS(square, 1, 25);
    CU(cuStreamSynchronize(reader));
    plugbay_tensor_free(square);
    plugbay_tensor_free(x);
    return found[0] == 2 && found[1] == 10;
}

int main(int argc, char **argv) {
    CUcontext context;
    CHECK(argc == 2);
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context, 1));
    CU(cuCtxPushCurrent(context));
    OK(plugbay_runtime_new(NULL, &runtime));
    gpu = opened(runtime, "cuda:1");
    const CUstream own = new_stream();

    if (!strcmp(argv[1], "import")) import();
    else if (!strcmp(argv[1], "refusals")) refusals();
    else if (!strcmp(argv[1], "default")) CHECK(reads_the_sum(0, NULL));
    else if (!strcmp(argv[1], "legacy")) CHECK(reads_the_sum(1, CU_STREAM_LEGACY));
    else if (!strcmp(argv[1], "per-thread")) CHECK(reads_the_sum(2, CU_STREAM_PER_THREAD));
    else if (!strcmp(argv[1], "named")) CHECK(reads_the_sum((int64_t)own, own));
    else CHECK(!strcmp(argv[1], "unordered") && !reads_the_sum(-1, own));

    plugbay_device_free(gpu);
    plugbay_runtime_free(runtime);
    CU(cuStreamDestroy(own));
    CU(cuCtxPopCurrent(NULL));
    CU(cuDevicePrimaryCtxRelease(1));
}
