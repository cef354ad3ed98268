// A Plugbay device with a compiler. Its tensors are in ordinary memory, for an SDK that takes
// pointers. Work is done when each call returns. Several threads may call at once.

#include <stdlib.h>

#include "device.h"

// A slot has to take arguments that it may not need.
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define NAME "@NAME@"

static PlugbayError *out_of_memory(const PlugbayHost *host) {
    // On this code the host empties its cache and tries again.
    return host->error(PLUGBAY_CODE_RESOURCE_EXHAUSTED, plugbay_str("out of memory"));
}

// If the SDK or the driver is absent, return an error that says so: users see it.
static PlugbayError *list(void *state, const PlugbayHost *host, const PlugbayDeviceSink *sink) {
    const PlugbayDeviceInfo info = {
        .struct_size = sizeof info,
        .description = PLUGBAY_STR("A new device with a compiler"),
    };
    sink->add(sink, &info);
    return NULL;
}

static PlugbayError *open_device(void *state, const PlugbayHost *host, uint32_t ordinal,
                                 void **instance) {
    Device *device = malloc(sizeof *device);
    if (!device) return out_of_memory(host);
    device->host = host; // It lasts until the device is closed.
    *instance = device;
    return NULL;
}

// The host never looks inside a handle. This may be slow: the host uses freed memory again.
static PlugbayError *allocate(void *instance, uint64_t size, void **handle) {
    const Device *device = instance;
    *handle = malloc(size);
    return *handle ? NULL : out_of_memory(device->host);
}

static void deallocate(void *instance, void *handle) {
    free(handle);
}

static PlugbayError *write_memory(void *instance, void *stream, void *handle, uint64_t offset,
                                  const void *source, uint64_t length) {
    memcpy((char *)handle + offset, source, length);
    return NULL;
}

static PlugbayError *read_memory(void *instance, void *stream, void *handle, uint64_t offset,
                                 void *target, uint64_t length) {
    memcpy(target, (char *)handle + offset, length);
    return NULL;
}

static void *address(void *instance, void *handle) {
    return handle;
}

static const void *extension(void *instance, PlugbayStr name) {
    // This says that allocations are ordinary memory, so each tensor comes with its `data`.
    static const PlugbayHostMemory memory = {.struct_size = sizeof memory, .address = address};
    if (same(name, plugbay_str("host.v1"))) return &memory;
    if (same(name, plugbay_str("compiler.v1"))) return &compiler;
    return NULL;
}

// Runs whenever Plugbay starts, so it only describes things. The host copies these tables.
PlugbayError *plugbay_plugin_init(const PlugbayHost *host) {
    static const PlugbayField fields[] = PLUGBAY_FIELDS;
    const PlugbayPlugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = PLUGBAY_ABI_MAJOR,
        .abi_minor = PLUGBAY_ABI_MINOR,
        .name = PLUGBAY_STR(NAME),
        .version = PLUGBAY_STR("0.1.0"),
        .description = PLUGBAY_STR("A new compiler"),
        .fields = fields,
        .field_count = sizeof fields / sizeof *fields,
    };
    const PlugbayDeviceKind kind = {
        .struct_size = sizeof kind,
        .name = PLUGBAY_STR(NAME),
        .list = list,
        .open = open_device,
        .close = free,
        .allocate = allocate,
        .deallocate = deallocate,
        .write = write_memory,
        .read = read_memory,
        .extension = extension,
    };
    PlugbayError *error = host->declare(host, &plugin);
    if (!error) error = host->register_device(host, &kind);
    return error;
}
