// The device later:0, which has streams, events, timers and pinned memory. Queued work is done only
// when the host asks about an event, so a host that reads a result early, or frees memory that is
// still in use, gets wrong answers. Its kernels work in place, report faults, decline nodes, pack
// weights and take scratch memory.

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "plugbay.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

typedef struct Work Work;

// One queue serves all of an instance's streams, which keeps every order that they can ask for.
typedef struct {
    const PlugbayHost *host;
    pthread_mutex_t lock;
    Work *first, **last;
} Device;

// The queue and the host each hold an event until they are done with it.
typedef struct {
    int holders, complete;
    uint64_t time;
} Event;

struct Work {
    void (*run)(const Work *work);
    void *y, *fault;
    const void *a, *b;
    int64_t sizes[4];
    Work *next;
};

static PlugbayError *no_memory(const Device *device) {
    return device->host->error(PLUGBAY_CODE_RESOURCE_EXHAUSTED, plugbay_str("out of memory"));
}

static PlugbayError *queue(Device *device, Work work) {
    Work *queued = malloc(sizeof work);
    if (!queued) return no_memory(device);
    *queued = work;
    pthread_mutex_lock(&device->lock);
    *device->last = queued;
    device->last = &queued->next;
    pthread_mutex_unlock(&device->lock);
    return NULL;
}

// Does the oldest work. The caller holds the lock.
static void advance(Device *device) {
    Work *work = device->first;
    device->first = work->next;
    if (!device->first) device->last = &device->first;
    work->run(work);
    free(work);
}

// ---- Instances and memory

static PlugbayError *list(void *state, const PlugbayHost *host, const PlugbayDeviceSink *sink) {
    const PlugbayDeviceInfo info = {
        .struct_size = sizeof info,
        .description = PLUGBAY_STR("A device that puts its work off"),
        .alignment = 16,
    };
    sink->add(sink, &info);
    sink->add(sink, &info);
    return NULL;
}

static PlugbayError *open_device(void *state, const PlugbayHost *host, uint32_t ordinal, void **out) {
    Device *device = calloc(1, sizeof *device);
    if (!device) return host->error(PLUGBAY_CODE_RESOURCE_EXHAUSTED, plugbay_str("out of memory"));
    device->host = host;
    device->last = &device->first;
    pthread_mutex_init(&device->lock, NULL);
    *out = device;
    return NULL;
}

static void close_device(void *device) {
    pthread_mutex_destroy(&((Device *)device)->lock);
    free(device);
}

static PlugbayError *allocate(void *device, uint64_t size, void **handle) {
    *handle = malloc(size);
    return *handle ? NULL : no_memory(device);
}

static void deallocate(void *device, void *handle) {
    free(handle);
}

static void pinned_deallocate(void *device, void *address, uint64_t size) {
    free(address);
}

static void run_copy(const Work *work) {
    memcpy(work->y, work->a, (size_t)work->sizes[0]);
}

static PlugbayError *write_memory(void *device, void *stream, void *handle, uint64_t offset,
                                  const void *source, uint64_t length) {
    void *target = (char *)handle + offset;
    return queue(device, (Work){run_copy, target, .a = source, .sizes = {(int64_t)length}});
}

static PlugbayError *read_memory(void *device, void *stream, void *handle, uint64_t offset,
                                 void *target, uint64_t length) {
    return write_memory(device, stream, target, 0, (char *)handle + offset, length);
}

static PlugbayError *copy_memory(void *device, void *stream, void *handle, uint64_t offset,
                                 void *source_device, void *source, uint64_t source_offset,
                                 uint64_t length) {
    return write_memory(device, stream, handle, offset, (char *)source + source_offset, length);
}

// ---- Streams and events

static PlugbayError *stream_create(void *device, void **stream) {
    *stream = device;
    return NULL;
}

static void stream_destroy(void *instance, void *stream) {
    Device *device = instance;
    pthread_mutex_lock(&device->lock);
    while (device->first) advance(device);
    pthread_mutex_unlock(&device->lock);
}

static PlugbayError *stream_wait(void *device, void *stream, void *event) {
    return NULL;
}

static void run_event(const Work *work) {
    Event *event = work->y;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->time = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    event->complete = 1;
    if (--event->holders == 0) free(event);
}

static PlugbayError *event_record(void *device, void *stream, uint32_t flags, void **out) {
    Event *event = malloc(sizeof *event);
    if (!event) return no_memory(device);
    *event = (Event){.holders = 2};
    *out = event;
    PlugbayError *error = queue(device, (Work){run_event, .y = event});
    if (error) free(event);
    return error;
}

static PlugbayError *event_poll(void *instance, void *event, uint32_t *complete) {
    Device *device = instance;
    pthread_mutex_lock(&device->lock);
    if (!((Event *)event)->complete) advance(device);
    *complete = (uint32_t)((Event *)event)->complete;
    pthread_mutex_unlock(&device->lock);
    return NULL;
}

static PlugbayError *event_wait(void *device, void *event) {
    for (uint32_t complete = 0; !complete;) event_poll(device, event, &complete);
    return NULL;
}

static void event_destroy(void *instance, void *event) {
    Device *device = instance;
    pthread_mutex_lock(&device->lock);
    if (--((Event *)event)->holders == 0) free(event);
    pthread_mutex_unlock(&device->lock);
}

static PlugbayError *event_elapsed(void *device, void *start, void *end, uint64_t *nanoseconds) {
    *nanoseconds = ((Event *)end)->time - ((Event *)start)->time;
    return NULL;
}

// ---- Kernels

static void *start(const PlugbayTensor *tensor) {
    return (char *)tensor->handle + tensor->offset;
}

static void run_negate(const Work *work) {
    const float *x = work->a;
    float *y = work->y;
    for (int64_t i = 0; i < work->sizes[0]; i++) y[i] = -x[i];
}

static PlugbayError *negate(void *state, const PlugbayCall *call) {
    const PlugbayTensor *y = call->outputs[0];
    int64_t count = 1;
    for (uint64_t axis = 0; axis < y->rank; axis++) count *= y->shape[axis];
    return queue(call->device, (Work){run_negate, start(y), .a = start(call->inputs[0]), .sizes = {count}});
}

static void run_gather(const Work *work) {
    const int64_t outer = work->sizes[0], n = work->sizes[1], inner = work->sizes[2];
    const int64_t picks = work->sizes[3], *indices = work->b;
    for (int64_t pick = 0; pick < picks; pick++) {
        const int64_t index = indices[pick] < 0 ? indices[pick] + n : indices[pick];
        if (index < 0 || index >= n) {
            *(uint32_t *)work->fault = PLUGBAY_FAULT_INDEX;
            continue;
        }
        for (int64_t o = 0; o < outer; o++) {
            const float *row = (const float *)work->a + (o * n + index) * inner;
            memcpy((float *)work->y + (o * picks + pick) * inner, row, (size_t)inner * sizeof *row);
        }
    }
}

static PlugbayError *gather(void *state, const PlugbayCall *call) {
    const PlugbayTensor *data = call->inputs[0], *y = call->outputs[0];
    const Work work = {run_gather, start(y), start(call->fault), start(data), start(call->inputs[1]),
                       .sizes = {data->shape[0], data->shape[1], data->shape[2], y->shape[1]}};
    return queue(call->device, work);
}

static void run_transpose(const Work *work) {
    const int64_t k = work->sizes[0], n = work->sizes[1];
    const float *b = work->a;
    float *packed = work->y;
    for (int64_t i = 0; i < k * n; i++) packed[i % n * k + i / n] = b[i];
}

static void run_multiply(const Work *work) {
    const int64_t m = work->sizes[0], k = work->sizes[1], n = work->sizes[2];
    const float *a = work->a, *packed = work->b;
    for (int64_t i = 0; i < m * n; i++) {
        double sum = 0;
        for (int64_t j = 0; j < k; j++) sum += (double)a[i / n * k + j] * packed[i % n * k + j];
        ((float *)work->y)[i] = (float)sum;
    }
}

// Transposes B into memory from the host: retained from `create`, and scratch from `compute`.
static PlugbayError *pack(const PlugbayCall *call, const PlugbayTensor **packed) {
    const PlugbayTensor *b = call->inputs[1];
    const int64_t k = b->shape[0], n = b->shape[1];
    PlugbayError *error = call->allocate(call, b->dtype, (uint64_t)(k * n + 1), packed);
    if (error) return error;
    return queue(call->device, (Work){run_transpose, start(*packed), .a = start(b), .sizes = {k, n}});
}

static PlugbayError *takes_matrices(void *state, const PlugbayCall *call) {
    if (call->inputs[0]->rank == 2) return NULL;
    return call->host->error(PLUGBAY_CODE_UNIMPLEMENTED, plugbay_str("it takes no batch"));
}

static PlugbayError *prepare(void *state, const PlugbayCall *call, void **node, uint64_t *consumed) {
    const PlugbayTensor *packed;
    const int is_constant = (call->inputs[1]->flags & PLUGBAY_TENSOR_ON_DEVICE) != 0;
    PlugbayError *error = is_constant ? pack(call, &packed) : NULL;
    if (error) return error;
    int *is_packed = malloc(sizeof *is_packed);
    if (!is_packed) return no_memory(call->device);
    *is_packed = is_constant;
    *node = is_packed;
    *consumed = (uint64_t)is_constant << 1;
    return NULL;
}

static PlugbayError *multiply(void *is_packed, const PlugbayCall *call) {
    const PlugbayTensor *a = call->inputs[0], *y = call->outputs[0];
    const PlugbayTensor *packed = *(int *)is_packed ? call->retained[0] : NULL;
    PlugbayError *error = packed ? NULL : pack(call, &packed);
    if (error) return error;
    const Work work = {run_multiply, start(y), .a = start(a), .b = start(packed),
                       .sizes = {y->shape[0], a->shape[1], y->shape[1]}};
    return queue(call->device, work);
}

PlugbayError *plugbay_plugin_init(const PlugbayHost *host) {
    static const PlugbayField fields[] = PLUGBAY_FIELDS;
    static const PlugbayDType dtypes[] = {PLUGBAY_F32};
    const PlugbayPlugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = PLUGBAY_ABI_MAJOR,
        .abi_minor = PLUGBAY_ABI_MINOR,
        .name = PLUGBAY_STR("later"),
        .fields = fields,
        .field_count = sizeof fields / sizeof *fields,
    };
    const PlugbayDeviceKind kind = {
        .struct_size = sizeof kind,
        .name = plugin.name,
        .list = list,
        .open = open_device,
        .close = close_device,
        .allocate = allocate,
        .deallocate = deallocate,
        .write = write_memory,
        .read = read_memory,
        .copy = copy_memory,
        .stream_create = stream_create,
        .stream_destroy = stream_destroy,
        .stream_wait = stream_wait,
        .event_record = event_record,
        .event_poll = event_poll,
        .event_wait = event_wait,
        .event_destroy = event_destroy,
        .event_elapsed = event_elapsed,
        .pinned_allocate = allocate,
        .pinned_deallocate = pinned_deallocate,
    };
    const PlugbayKernel kernels[] = {
        {.op = PLUGBAY_STR("Neg"), .form = 6, .compute = negate, .in_place_inputs = 1},
        {.op = PLUGBAY_STR("Gather"), .form = 1, .compute = gather, .flags = PLUGBAY_KERNEL_FAULTS},
        {.op = PLUGBAY_STR("MatMul"), .form = 1, .compute = multiply, .supports = takes_matrices,
         .create = prepare, .destroy = free},
    };
    PlugbayError *error = host->declare(host, &plugin);
    if (!error) error = host->register_device(host, &kind);
    for (size_t i = 0; !error && i < sizeof kernels / sizeof *kernels; i++) {
        PlugbayKernel kernel = kernels[i];
        kernel.struct_size = sizeof kernel;
        kernel.device_kind = kind.name;
        kernel.dtypes = dtypes;
        kernel.dtype_count = 1;
        error = host->register_kernel(host, &kernel);
    }
    return error;
}
