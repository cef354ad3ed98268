// The device toy:0, whose memory is the heap. With kernels.c it runs a transformer.
// Work is done when a call returns, so `stream` is null.

#include <stdlib.h>

#include "plugbay.h"

// A slot has to take arguments that it may not need.
#pragma GCC diagnostic ignored "-Wunused-parameter"

// In kernels.c.
PlugbayError *register_kernels(const PlugbayHost *host, PlugbayStr kind);

static PlugbayError *list(void *state, const PlugbayHost *host, const PlugbayDeviceSink *sink) {
    const PlugbayDeviceInfo info = {
        .struct_size = sizeof info,
        .description = PLUGBAY_STR("A toy device in plain C"),
    };
    sink->add(sink, &info);
    return NULL;
}

// An instance is any pointer. This one needs nothing but the host, to make errors with.
static PlugbayError *open_device(void *state, const PlugbayHost *host, uint32_t ordinal,
                                 void **device) {
    *device = (void *)host;
    return NULL;
}

static PlugbayError *allocate(void *device, uint64_t size, void **handle) {
    const PlugbayHost *host = device;
    *handle = malloc(size);
    if (!*handle) return host->error(PLUGBAY_CODE_RESOURCE_EXHAUSTED, plugbay_str("out of memory"));
    return NULL;
}

static void deallocate(void *device, void *handle) {
    free(handle);
}

static PlugbayError *write_memory(void *device, void *stream, void *handle, uint64_t offset,
                                  const void *source, uint64_t length) {
    memcpy((char *)handle + offset, source, length);
    return NULL;
}

static PlugbayError *read_memory(void *device, void *stream, void *handle, uint64_t offset,
                                 void *target, uint64_t length) {
    memcpy(target, (char *)handle + offset, length);
    return NULL;
}

PlugbayError *plugbay_plugin_init(const PlugbayHost *host) {
    static const PlugbayField fields[] = PLUGBAY_FIELDS;
    const PlugbayPlugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = PLUGBAY_ABI_MAJOR,
        .abi_minor = PLUGBAY_ABI_MINOR,
        .name = PLUGBAY_STR("toy"),
        .fields = fields,
        .field_count = sizeof fields / sizeof *fields,
    };
    const PlugbayDeviceKind kind = {
        .struct_size = sizeof kind,
        .name = PLUGBAY_STR("toy"),
        .list = list,
        .open = open_device,
        .allocate = allocate,
        .deallocate = deallocate,
        .write = write_memory,
        .read = read_memory,
    };
    PlugbayError *error = host->declare(host, &plugin);
    if (!error) error = host->register_device(host, &kind);
    if (!error) error = register_kernels(host, kind.name);
    return error;
}
