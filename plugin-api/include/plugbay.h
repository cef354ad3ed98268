// plugbay.h: the contract between a Plugbay host and its plugins. C99 or C++11; 64-bit targets.
// SPDX-License-Identifier: Apache-2.0
// Generated from plugin-api/src/raw by tools/abi/run; do not edit.
//
// A plugin is a shared library that exports one function, `plugbay_plugin_init`, and imports
// nothing from the host. That function gets a `PlugbayHost`, declares the plugin, and registers
// tables of callbacks ("slots") for devices, kernels, ops and filesystems. Registering only
// describes them. The host later opens instances, and each instance owns its threads, locks and
// sockets: one library may serve several runtimes in a process, so keep no state in globals.
//
// These rules hold for every struct and slot, unless its own comment says otherwise.
//
// Lending. An argument, and all that it points to, is lent until the call returns. Copy what you
// need for longer. A pointer argument is not null. Memory is freed by the side that allocated it.
//
// Out-parameters. The callee sets them when it succeeds. After a failure they hold nothing, and the
// caller neither uses nor frees them.
//
// Growth. A struct that is not marked "Frozen" starts with `struct_size`, and later versions append
// fields to it. Whoever makes one zeroes it and sets `struct_size` to its own `sizeof`. Whoever
// reads one stays within that size, and takes the fields past it as zero. Such a struct is never
// embedded in another or stored in a plain array. So an old plugin loads in a new host, and a new
// plugin in an old host unless it sets `minimum_host_minor`. Check `struct_size` before reading a
// field that was added after ABI 1.0.
//
// Zero is conservative. A zero field, a clear flag or a null slot always asks for the plainest
// behaviour. The host sets a field, flag or value that changes what a call means only for a plugin
// that declared that it understands it, so a plugin may ignore whatever it does not know. The host in
// turn ignores fields, flags and capabilities that are newer than it is: a plugin that would go wrong
// without one sets `minimum_host_minor`.
//
// Errors. A slot that can fail returns a `PlugbayError *`, which is null on success. The receiver
// owns the error, and either returns it in turn or releases it.
//
// No unwinding. No C++ exception, Rust panic or `longjmp` may leave a slot, in either direction.
// Catch it, and return an error.
//
// Threads. Slots may be called from any thread. The host holds no lock of its own while it calls a
// plugin, so a slot may call back into the host. "May block" allows a slot to wait for a driver, a
// disk or a network; one that gets a `PlugbayContext` polls it while it waits.
//
// Fork. In a forked child the host never calls or destroys an instance or handle that the parent
// made, unless the plugin sets `PLUGBAY_PLUGIN_FORK_SAFE`. It leaks them and opens new instances
// from the tables that were registered, without running init again.
//
// Libraries are never unloaded. A process may exit with instances still open, and with no call of
// `close` or `destroy`.

#ifndef PLUGBAY_H
#define PLUGBAY_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct PlugbayStr PlugbayStr;
typedef struct PlugbayRange PlugbayRange;
typedef struct PlugbayDType PlugbayDType;
typedef struct PlugbayError PlugbayError;
typedef struct PlugbayContext PlugbayContext;
typedef struct PlugbayField PlugbayField;
typedef struct PlugbayPlugin PlugbayPlugin;
typedef struct PlugbayHost PlugbayHost;
typedef struct PlugbayDeviceInfo PlugbayDeviceInfo;
typedef struct PlugbayDeviceSink PlugbayDeviceSink;
typedef struct PlugbayDeviceKind PlugbayDeviceKind;
typedef struct PlugbayHostMemory PlugbayHostMemory;
typedef struct PlugbayCuda PlugbayCuda;
typedef struct PlugbayTensor PlugbayTensor;
typedef struct PlugbayAttribute PlugbayAttribute;
typedef struct PlugbayCall PlugbayCall;
typedef struct PlugbayKernel PlugbayKernel;
typedef struct PlugbayOp PlugbayOp;
typedef struct PlugbayRecorder PlugbayRecorder;
typedef struct PlugbayGraphNode PlugbayGraphNode;
typedef struct PlugbayWeight PlugbayWeight;
typedef struct PlugbayGraph PlugbayGraph;
typedef struct PlugbayByteSink PlugbayByteSink;
typedef struct PlugbayCompiler PlugbayCompiler;
typedef struct PlugbayConnector PlugbayConnector;
typedef struct PlugbayModel PlugbayModel;
typedef struct PlugbayRemote PlugbayRemote;
typedef struct PlugbayLocation PlugbayLocation;
typedef struct PlugbayProperty PlugbayProperty;
typedef struct PlugbayEntry PlugbayEntry;
typedef struct PlugbayEntrySink PlugbayEntrySink;
typedef struct PlugbayListRequest PlugbayListRequest;
typedef struct PlugbayWriteRequest PlugbayWriteRequest;
typedef struct PlugbayFilesystem PlugbayFilesystem;

// =================================================================================================
// Strings, element types, errors and cancellation: what every part of the ABI shares.
// =================================================================================================

// A host refuses a plugin built for another major version.
#define PLUGBAY_ABI_MAJOR 1
// Rises whenever a field, flag or value is added.
#define PLUGBAY_ABI_MINOR 1

// Borrowed bytes, with no terminator. Names and messages are UTF-8; paths and tokens are any
// bytes. Frozen.
struct PlugbayStr {
    // The first byte. May be null if `length` is 0.
    const char *data;
    // The number of bytes.
    uint64_t length;
};

// A run of bytes in a file. Frozen.
struct PlugbayRange {
    // Where the run starts.
    uint64_t offset;
    // The number of bytes.
    uint64_t length;
};

// Two's complement integers.
#define PLUGBAY_DTYPE_INT 0
// Unsigned integers.
#define PLUGBAY_DTYPE_UINT 1
// IEEE 754 binary floating point.
#define PLUGBAY_DTYPE_FLOAT 2
// bfloat16: the upper half of a 32-bit float.
#define PLUGBAY_DTYPE_BFLOAT 4
// Truth values of 8 bits. Kernels write 0 or 1, and read anything but 0 as true.
#define PLUGBAY_DTYPE_BOOL 6

// An element type, laid out and numbered as DLPack's `DLDataType`. Frozen.
struct PlugbayDType {
    // A `PLUGBAY_DTYPE_` value.
    uint8_t code;
    // The width of one lane.
    uint8_t bits;
    // 1 for every type that the host has.
    uint16_t lanes;
};

// The caller cancelled the call.
#define PLUGBAY_CODE_CANCELLED 1
// No other code fits. The host reads a code that it does not know as this one.
#define PLUGBAY_CODE_UNKNOWN 2
// An argument is wrong, whatever the state of the system.
#define PLUGBAY_CODE_INVALID_ARGUMENT 3
// Time ran out.
#define PLUGBAY_CODE_DEADLINE_EXCEEDED 4
// The file, bucket or device does not exist.
#define PLUGBAY_CODE_NOT_FOUND 5
// What was to be created exists.
#define PLUGBAY_CODE_ALREADY_EXISTS 6
// The caller is known, and is not allowed to do this.
#define PLUGBAY_CODE_PERMISSION_DENIED 7
// Memory, disk space or a quota ran out.
#define PLUGBAY_CODE_RESOURCE_EXHAUSTED 8
// The system is in the wrong state: the wrong kind of entry, a file used as a parent, a
// directory that is not empty.
#define PLUGBAY_CODE_FAILED_PRECONDITION 9
// Someone else's change got in the way.
#define PLUGBAY_CODE_ABORTED 10
// An index or offset is past the end.
#define PLUGBAY_CODE_OUT_OF_RANGE 11
// The plugin does not do this, and has changed nothing.
#define PLUGBAY_CODE_UNIMPLEMENTED 12
// A bug, such as a caught panic.
#define PLUGBAY_CODE_INTERNAL 13
// A service, driver or device cannot be reached.
#define PLUGBAY_CODE_UNAVAILABLE 14
// Data is corrupt or cut short.
#define PLUGBAY_CODE_DATA_LOSS 15
// Credentials are missing or were rejected.
#define PLUGBAY_CODE_UNAUTHENTICATED 16

// The same call may succeed later.
#define PLUGBAY_ERROR_RETRYABLE 1
// The device is gone for good. The host queues nothing more on it, and only releases what it
// holds.
#define PLUGBAY_ERROR_DEVICE_LOST 2

// A failure. Calls that can fail return a pointer to one, or null on success. Whoever receives
// it owns it, and either returns it in turn or calls `release`. `PlugbayHost.error` makes one; a
// static one with no `release` does as well.
struct PlugbayError {
    // `sizeof(PlugbayError)`.
    uint64_t struct_size;
    // A `PLUGBAY_CODE_` value. They are gRPC's status codes.
    uint32_t code;
    // `PLUGBAY_ERROR_` flags.
    uint32_t flags;
    // The cause and, if there is one, the remedy. The host adds the plugin's name and the file,
    // device or op. Never holds a secret.
    PlugbayStr message;
    // Frees the error and its message. Called once, on any thread. If null, nothing is freed.
    void (*release)(PlugbayError *error);
};

// Passed to calls that can wait long. The host makes it, and it lasts until that call returns.
struct PlugbayContext {
    // `sizeof(PlugbayContext)`.
    uint64_t struct_size;
    // Returns nonzero once the caller has given up; the plugin then returns CANCELLED as soon as
    // it can. Poll it about every 100 ms while waiting. Any thread; does not block; never null.
    uint32_t (*is_cancelled)(const PlugbayContext *context);
    // In a filesystem's `copy` and `copy_version`, says how many of the file's bytes have been
    // copied so far; in `remove_tree`, how many entries are gone. Other calls' reports are
    // ignored. Any thread; may block briefly; never null.
    void (*report_progress)(const PlugbayContext *context, uint64_t bytes);
};

// =================================================================================================
// The entry point, the host's table, and how a plugin introduces itself.
// =================================================================================================

// The type of `plugbay_plugin_init`, the one symbol that a plugin exports.
//
// It calls `host->declare`, then registers what it offers. It runs once for each runtime that
// loads the plugin, perhaps on several threads at once, and should be quick: drivers, threads and
// sockets belong to the instances that are opened later. If it returns an error, or any of its
// registrations failed, nothing that it registered is kept.
typedef PlugbayError *(*PlugbayInit)(const PlugbayHost *host);

// Where one field lay when a plugin was built. Frozen.
struct PlugbayField {
    // The struct and the field, as in `PlugbayHost.log`.
    PlugbayStr name;
    // The field's offset in its struct.
    uint32_t offset;
    // The field's size.
    uint32_t size;
};

// The plugin's instances and handles work in a forked child, even if another thread was inside
// the plugin at the fork. Without this flag the child never calls or destroys what it inherited,
// and opens new instances. So it does for a device with streams, whatever the plugin declares.
#define PLUGBAY_PLUGIN_FORK_SAFE 1

// Who a plugin is. Its first three fields stay the same in every major version.
struct PlugbayPlugin {
    // `sizeof(PlugbayPlugin)`.
    uint64_t struct_size;
    // `PLUGBAY_ABI_MAJOR`.
    uint32_t abi_major;
    // `PLUGBAY_ABI_MINOR`.
    uint32_t abi_minor;
    // Lower-case letters, digits, `-` and `_`, starting with a letter. Users name it in options.
    PlugbayStr name;
    // The plugin's own version, in any form. May be empty.
    PlugbayStr version;
    // One line on what it is. May be empty.
    PlugbayStr description;
    // Hosts with a lower minor version refuse the plugin. 0 loads in all of them.
    uint32_t minimum_host_minor;
    // `PLUGBAY_PLUGIN_` flags.
    uint32_t flags;
    // The layout that the plugin was built with: an array initialised from `PLUGBAY_FIELDS`. The
    // host refuses the plugin if a field that both have lies elsewhere. If null, it checks nothing.
    const PlugbayField *fields;
    // The length of `fields`.
    uint64_t field_count;
    // Passed to `destroy`.
    void *state;
    // Frees `state` and the `state` of everything registered. Called at most once, after every
    // instance is closed, or after a failed or refused init if `declare` had succeeded. May block.
    // If null, nothing is called.
    void (*destroy)(void *state);
};

// Something failed that no returned error reports.
#define PLUGBAY_LOG_ERROR 1
// Something that the user should see.
#define PLUGBAY_LOG_WARNING 2
// Shown when the user asks for more.
#define PLUGBAY_LOG_INFO 3
// For the plugin's author.
#define PLUGBAY_LOG_DEBUG 4

// The option's value is never shown.
#define PLUGBAY_OPTION_SECRET 1

// Everything that the host does for a plugin, which therefore imports no symbol from it.
//
// No slot is null. Pass each the pointer that you were given, never a copy of the struct. The
// table given to init lasts until `PlugbayPlugin.destroy` returns, and one given to `open` until
// that instance's `close` returns. `declare` and the `register_` slots work only during init;
// they copy what they are given, and the host remembers a failure, so init may just release it.
// The other slots may be called from any thread at any time. The first four fields stay the same
// in every major version.
struct PlugbayHost {
    // The host's `sizeof(PlugbayHost)`. Check it before using a slot added after ABI 1.0.
    uint64_t struct_size;
    // The host's `PLUGBAY_ABI_MAJOR`.
    uint32_t abi_major;
    // The host's `PLUGBAY_ABI_MINOR`.
    uint32_t abi_minor;
    // Introduces the plugin. Call it first and once. If it fails, return its error and touch no
    // other slot: the host may be of another major version.
    PlugbayError *(*declare)(const PlugbayHost *host, const PlugbayPlugin *plugin);
    // Makes an error from a `PLUGBAY_CODE_` value and a message, which it copies. The caller owns
    // the result and may set its flags. Never returns null, and does not block. This function
    // pointer lasts as long as the process.
    PlugbayError *(*error)(uint32_t code, PlugbayStr message);
    // Logs one line at a `PLUGBAY_LOG_` level, under the plugin's name. May block briefly.
    void (*log)(const PlugbayHost *host, uint32_t level, PlugbayStr message);
    // Looks up an option. Returns 0 if it is not set; otherwise 1, with `*value` valid as long as
    // `host`. The table given to `open` also has that instance's own options. Since 1.1, the key
    // `KEY#depth` says which of the nested sets of those gave KEY, counting from 1; it is not set
    // for the plugin's own. Does not block.
    uint32_t (*option)(const PlugbayHost *host, PlugbayStr key, PlugbayStr *value);
    // Declares an option, with `PLUGBAY_OPTION_` flags. The host refuses undeclared ones.
    PlugbayError *(*register_option)(const PlugbayHost *host,
                                     PlugbayStr key,
                                     PlugbayStr description,
                                     uint32_t flags);
    // Registers a kind of device.
    PlugbayError *(*register_device)(const PlugbayHost *host, const PlugbayDeviceKind *kind);
    // Registers a kernel. Its op and its kind of device may be registered later, by any plugin.
    PlugbayError *(*register_kernel)(const PlugbayHost *host, const PlugbayKernel *kernel);
    // Registers an op in a domain of the plugin's own.
    PlugbayError *(*register_op)(const PlugbayHost *host, const PlugbayOp *op);
    // Registers a URI scheme.
    PlugbayError *(*register_filesystem)(const PlugbayHost *host,
                                         const PlugbayFilesystem *filesystem);
    // How many threads `parallel_for` can use, the caller's included. At least 1. Does not block.
    uint32_t (*thread_count)(const PlugbayHost *host);
    // Calls `task(argument, i)` once for each `i` below `count`, in any order, on the calling
    // thread and the host's pool, and returns when all have. Tasks compute: they must not wait
    // for each other or for I/O. They may call `parallel_for` themselves.
    void (*parallel_for)(const PlugbayHost *host,
                         uint64_t count,
                         void (*task)(void *argument, uint64_t index),
                         void *argument);
    // Opens a file of any scheme for reading, and describes it to `sink`. The caller owns `*file`
    // and closes it with `close_uri`. `context` (one that the host gave) and `sink` (the caller's
    // own) may be null. Blocks. Not for use during init.
    PlugbayError *(*open_uri)(const PlugbayHost *host,
                              const PlugbayContext *context,
                              PlugbayStr uri,
                              const PlugbayEntrySink *sink,
                              void **file);
    // Reads from a file that `open_uri` gave. `*count` is less than `length` only at the end of
    // the file. `context` may be null. Blocks. Several threads may read one file at once.
    PlugbayError *(*read_uri)(void *file,
                              const PlugbayContext *context,
                              uint64_t offset,
                              void *buffer,
                              uint64_t length,
                              uint64_t *count);
    // Closes a file that `open_uri` gave, once no read of it is running. May block.
    void (*close_uri)(void *file);
    // Keeps `host` valid until a matching `release`, for a plugin that needs it for longer than
    // it is lent. Does not block.
    void (*retain)(const PlugbayHost *host);
    // Undoes one `retain`. May block briefly.
    void (*release)(const PlugbayHost *host);
    // Looks up a table of further host functions by its versioned name. Returns null for a name
    // that this host does not know; ABI 1.0 defines none. Does not block.
    const void *(*extension)(const PlugbayHost *host, PlugbayStr name);
    // Since 1.1. Registers a scheme of devices' addresses.
    PlugbayError *(*register_connector)(const PlugbayHost *host, const PlugbayConnector *connector);
};

// =================================================================================================
// Devices: their memory, copies, streams and events.
// =================================================================================================

// `allocate` and `deallocate` are already cheap, so the host keeps no cache of freed memory.
#define PLUGBAY_DEVICE_OWN_POOL 1

// Describes one device. The plugin makes it.
struct PlugbayDeviceInfo {
    // `sizeof(PlugbayDeviceInfo)`.
    uint64_t struct_size;
    // What people call it: the product's name, and anything else worth a few words.
    PlugbayStr description;
    // Its memory in bytes, or 0 if unknown.
    uint64_t total_memory;
    // The host asks for no larger allocation. 0 for no limit.
    uint64_t largest_allocation;
    // The host rounds the size of each allocation up to a multiple of this power of two, and the
    // plugin aligns each to it. Offsets into an allocation are only element-aligned. 0 means 8.
    uint64_t alignment;
    // `PLUGBAY_DEVICE_` flags.
    uint64_t flags;
};

// Collects the answer to `PlugbayDeviceKind.list`. The host makes it.
struct PlugbayDeviceSink {
    // `sizeof(PlugbayDeviceSink)`.
    uint64_t struct_size;
    // Adds the device with the next ordinal, and copies `info`. One call at a time, before `list`
    // returns. Does not block; never null.
    void (*add)(const PlugbayDeviceSink *sink, const PlugbayDeviceInfo *info);
};

// The event will be passed to `event_elapsed`.
#define PLUGBAY_EVENT_TIMED 1

// A kind of device, such as `cuda`, whose devices are `cuda:0`, `cuda:1` and so on.
//
// `list`, `open`, `allocate`, `deallocate`, `write` and `read` are required. Memory is a handle,
// an offset and a length in bytes: the host never looks inside a handle, and never asks for an
// empty or out-of-bounds range.
//
// A device with no `stream_create` is synchronous: `stream` is always null, and work is done when
// its call returns. A device with `stream_create` also needs `stream_destroy`, `stream_wait`,
// `event_record`, `event_poll`, `event_wait` and `event_destroy`. Its copies and kernels are
// queued on a stream, need not block, and take effect in the order that they were queued. The host
// keeps all memory that they use, on either side, alive until an event shows them finished.
//
// Every slot may be called from several threads at once, even with the same stream.
struct PlugbayDeviceKind {
    // `sizeof(PlugbayDeviceKind)`.
    uint64_t struct_size;
    // Lower-case letters, digits, `-` and `_`, starting with a letter.
    PlugbayStr name;
    // Passed to `list` and `open`. The plugin owns it.
    void *state;
    // Tells `sink` of each device, without opening any. If the driver is absent or finds no
    // device, return an error that says so: users see it when they ask for one. May block.
    PlugbayError *(*list)(void *state, const PlugbayHost *host, const PlugbayDeviceSink *sink);
    // Makes an instance of a listed device, which owns all its threads, locks and driver state.
    // `*device` may be any value, and is passed to the slots below. One device may be open
    // several times. May block.
    PlugbayError *(*open)(void *state, const PlugbayHost *host, uint32_t ordinal, void **device);
    // Destroys an instance, after all its memory, streams, events and kernel states. May block.
    // If null, nothing is called.
    void (*close)(void *device);
    // Allocates `size` bytes, never 0, with any content, for use on any stream. `*handle` may be
    // any value. Return RESOURCE_EXHAUSTED when memory is short: the host then frees its cache
    // and tries again. May block.
    PlugbayError *(*allocate)(void *device, uint64_t size, void **handle);
    // Frees an allocation that no queued work uses. May block.
    void (*deallocate)(void *device, void *handle);
    // Copies from host memory, which has any alignment, to the device.
    PlugbayError *(*write)(void *device,
                           void *stream,
                           void *handle,
                           uint64_t offset,
                           const void *source,
                           uint64_t length);
    // Copies from the device to host memory, which has any alignment.
    PlugbayError *(*read)(void *device,
                          void *stream,
                          void *handle,
                          uint64_t offset,
                          void *target,
                          uint64_t length);
    // Copies to `device` from `source_device`: the same instance, or another of this kind. The
    // ranges do not overlap, and the source is ready in the order of `stream`, which is
    // `device`'s. If null or UNIMPLEMENTED, the host copies through its own memory.
    PlugbayError *(*copy)(void *device,
                          void *stream,
                          void *handle,
                          uint64_t offset,
                          void *source_device,
                          void *source_handle,
                          uint64_t source_offset,
                          uint64_t length);
    // Makes a stream, which the host owns until `stream_destroy`. May block. If null, the device
    // is synchronous.
    PlugbayError *(*stream_create)(void *device, void **stream);
    // Destroys a stream whose work has finished, or whose device is lost. Once it returns, no work
    // of the stream may touch any memory. May block.
    void (*stream_destroy)(void *device, void *stream);
    // Makes work queued on `stream` from now on wait for an event of the same instance. The host
    // may destroy the event as soon as this returns. Should not block.
    PlugbayError *(*stream_wait)(void *device, void *stream, void *event);
    // Makes an event that completes when all work queued on `stream` so far has, and sees to it
    // that this work starts. `flags` are `PLUGBAY_EVENT_` flags. The host owns the event until
    // `event_destroy`. Should not block.
    PlugbayError *(*event_record)(void *device, void *stream, uint32_t flags, void **event);
    // Sets `*complete` to 1 or 0. Does not block. Any error means that the device is lost; bad
    // data is reported through `PlugbayCall.fault`.
    PlugbayError *(*event_poll)(void *device, void *event, uint32_t *complete);
    // Blocks until the event completes. Any error means that the device is lost. It has no context:
    // queued work cannot be called back, and the host must wait for it before it frees memory.
    PlugbayError *(*event_wait)(void *device, void *event);
    // Destroys an event, complete or not. Should not block.
    void (*event_destroy)(void *device, void *event);
    // Gives the device's time between two complete, timed events of one stream. Does not block.
    // If null or UNIMPLEMENTED, traces show only when work was queued.
    PlugbayError *(*event_elapsed)(void *device, void *start, void *end, uint64_t *nanoseconds);
    // Allocates host memory that the device copies to and from quickly. The host stages the
    // transfers of a device with streams through it. May block. If null, or if it fails, `read`
    // and `write` get ordinary memory.
    PlugbayError *(*pinned_allocate)(void *device, uint64_t size, void **address);
    // Frees what `pinned_allocate` gave for `size` bytes, and is required with it. No queued work
    // uses the memory. May block.
    void (*pinned_deallocate)(void *device, void *address, uint64_t size);
    // Gives the bytes that are free on the device, counting other processes' use. May block. If
    // null or UNIMPLEMENTED, the host reports only its own use.
    PlugbayError *(*free_memory)(void *device, uint64_t *bytes);
    // Looks up a native interface or other extension by its versioned name, such as `host.v1`.
    // Returns a table that lasts until `close`, or null. Does not block. If null, there are none.
    const void *(*extension)(void *device, PlugbayStr name);
    // Readies the calling thread for the `create`, `compute` or `destroy` of a kernel that uses a
    // native interface, for instance by making a driver context current. A device that publishes
    // `record.v1` is also entered around a replay and its copies, so its calls may nest. Should not
    // block. If null, nothing is called.
    PlugbayError *(*enter)(void *device);
    // Undoes a successful `enter`, on the same thread. If null, nothing is called.
    void (*leave)(void *device);
};

// The native interface `host.v1`: the device's memory is ordinary memory of this process. The
// host then fills in `PlugbayTensor.data`, and reads results with no copy. Any thread may call
// either slot; neither blocks.
struct PlugbayHostMemory {
    // `sizeof(PlugbayHostMemory)`.
    uint64_t struct_size;
    // Gives the address of an allocation, aligned to at least 8 bytes unless it was adopted. The
    // address holds until the allocation is freed. Required.
    void *(*address)(void *device, void *handle);
    // Makes a handle for element-aligned memory that the host owns, such as weights in a mapped
    // file. It is only ever read. `deallocate` later frees the handle and leaves the memory. If
    // null or UNIMPLEMENTED, the host copies the data.
    PlugbayError *(*adopt)(void *device, const void *address, uint64_t size, void **handle);
};

// =================================================================================================
// The native interface of CUDA devices.
// =================================================================================================

// The native interface `cuda.v1`: the device is an NVIDIA GPU, used through its primary context.
// That context is current between the device's `enter` and `leave`, and so in the `create`,
// `compute` and `destroy` of a kernel that names this interface. Such a kernel queues its work on
// the call's stream, with the slots below or with any CUDA library, and does not wait for it.
//
// `device`, `stream` and `handle` are those of a `PlugbayCall` and its tensors. No slot is null.
// Any thread may call any, and several at once. Only `compile` and `synchronize` block. The last
// three are how the host shares tensors with other libraries, by DLPack.
struct PlugbayCuda {
    // `sizeof(PlugbayCuda)`.
    uint64_t struct_size;
    // Gives the device's number, as `cuDeviceGet` and `cudaSetDevice` take it.
    uint32_t (*ordinal)(void *device);
    // Gives the `CUcontext`, which lasts until the device is closed.
    void *(*context)(void *device);
    // Gives a stream's `CUstream`, which lasts as long as it. It is non-blocking: work on CUDA's
    // default stream is not ordered with it.
    void *(*stream)(void *device, void *stream);
    // Gives the `CUdeviceptr` of an allocation, aligned to 256 bytes unless it was adopted. Add a
    // tensor's `offset`.
    uint64_t (*address)(void *device, void *handle);
    // Compiles CUDA C++17, which includes no header, and gives the `CUfunction` of the `extern "C"`
    // kernel `name`. The device owns the function, which lasts until it is closed. One source is
    // compiled once. If it does not compile, the error has the compiler's log.
    PlugbayError *(*compile)(void *device, PlugbayStr source, PlugbayStr name, void **function);
    // Queues a `CUfunction` of this context, as `cuLaunchKernel` does. `grid` and `block` have
    // three sizes each, and `arguments` has the address of each of the kernel's arguments. All are
    // copied before this returns.
    PlugbayError *(*launch)(void *device,
                            void *stream,
                            void *function,
                            const uint32_t *grid,
                            const uint32_t *block,
                            uint32_t shared_bytes,
                            void **arguments);
    // Makes a handle for `size` bytes, never 0, that another library owns in this context.
    // `address` has any alignment, but kernels see only element-aligned tensors. The memory is only
    // ever read. `deallocate` later frees the handle and leaves the memory.
    PlugbayError *(*adopt)(void *device, uint64_t address, uint64_t size, void **handle);
    // Makes work queued on `later` from now on wait for the work queued on `earlier` so far. Each
    // is a `CUstream` of this context, whoever made it, or `CU_STREAM_LEGACY` or
    // `CU_STREAM_PER_THREAD`. Neither is used after this returns.
    PlugbayError *(*order)(void *device, void *earlier, void *later);
    // Waits for all the work queued in this context so far, other libraries' included.
    PlugbayError *(*synchronize)(void *device);
};

// =================================================================================================
// Kernels, custom ops, and the call that both receive.
// =================================================================================================

// `handle` and `offset` name the tensor's memory.
#define PLUGBAY_TENSOR_ON_DEVICE 1
// The elements lie in row-major order with no gaps.
#define PLUGBAY_TENSOR_CONTIGUOUS 2
// Since 1.1, and only in what a compiler is shown. The tensor will be an initializer of the graph.
#define PLUGBAY_TENSOR_CONSTANT 4
// Since 1.1, and only in what a compiler is shown. The tensor follows from constants and from
// other tensors' shapes, and not from any data.
#define PLUGBAY_TENSOR_FROM_SHAPES 8

// One argument of a call. The host makes it, and it lasts until that call returns, so queued
// work must copy the shape and strides that it needs.
//
// With neither `PLUGBAY_TENSOR_ON_DEVICE` nor `data`, it is only a description, or is empty.
// Arguments may share a handle. No other argument or call uses any memory between an output's
// lowest and highest elements, except as `PlugbayCall.in_place` says.
struct PlugbayTensor {
    // `sizeof(PlugbayTensor)`.
    uint64_t struct_size;
    // The element type.
    PlugbayDType dtype;
    // `PLUGBAY_TENSOR_` flags.
    uint32_t flags;
    // The number of dimensions: 0 for a scalar.
    uint64_t rank;
    // The size of each dimension. In a description, -1 is a size that is not known yet.
    const int64_t *shape;
    // The step of each dimension, in elements. May be zero or negative for a kernel with
    // `PLUGBAY_KERNEL_STRIDED`, and may be anything for a dimension of size 1. Null in a description.
    const int64_t *strides;
    // The allocation that holds the elements.
    void *handle;
    // Where in the allocation the element at index zero lies, in bytes. Element-aligned.
    uint64_t offset;
    // The address of the element at index zero, if the callee may use it during the call, or
    // else null. It is set for host-valued inputs, on a synchronous device that has `host.v1`,
    // and for a kernel that names `host.v1`. Never write to an input.
    void *data;
};

// An optional attribute that was not given and has no default.
#define PLUGBAY_ATTRIBUTE_ABSENT 0
// One integer, in `integer`.
#define PLUGBAY_ATTRIBUTE_INT 1
// One number, in `number`.
#define PLUGBAY_ATTRIBUTE_FLOAT 2
// Bytes, in `string`.
#define PLUGBAY_ATTRIBUTE_STRING 3
// `count` integers, in `integers`.
#define PLUGBAY_ATTRIBUTE_INTS 4
// `count` numbers, in `numbers`.
#define PLUGBAY_ATTRIBUTE_FLOATS 5
// In `PlugbayOp.attributes`: every node must give the attribute, so the value here is unused.
#define PLUGBAY_ATTRIBUTE_REQUIRED 1

// A named constant that a node gives its op. In `PlugbayOp.attributes` it declares the name, the
// type and the default.
struct PlugbayAttribute {
    // `sizeof(PlugbayAttribute)`.
    uint64_t struct_size;
    // The attribute's name.
    PlugbayStr name;
    // `PLUGBAY_ATTRIBUTE_ABSENT`, `_INT`, `_FLOAT`, `_STRING`, `_INTS` or `_FLOATS`.
    uint32_t kind;
    // `PLUGBAY_ATTRIBUTE_REQUIRED`, or 0.
    uint32_t flags;
    // The value of an INT.
    int64_t integer;
    // The value of a FLOAT.
    double number;
    // The value of a STRING.
    PlugbayStr string;
    // The values of an INTS.
    const int64_t *integers;
    // The values of a FLOATS.
    const double *numbers;
    // The length of `integers` or `numbers`.
    uint64_t count;
};

// An index was out of range.
#define PLUGBAY_FAULT_INDEX 1
// An integer was divided by zero.
#define PLUGBAY_FAULT_DIVISION 2
// Some other value was not one that the op takes.
#define PLUGBAY_FAULT_VALUE 3

// One use of an op. The host makes it; it and all that it points to last until the callback
// returns. The op's form says what the inputs, outputs and attributes are, and the host has
// checked them against it. The two functions are for the calling thread only.
struct PlugbayCall {
    // `sizeof(PlugbayCall)`.
    uint64_t struct_size;
    // The table that the plugin's init received.
    const PlugbayHost *host;
    // The device instance. Null in `PlugbayOp.infer`.
    void *device;
    // The stream to queue work on, in `create` and `compute`. Null on a synchronous device.
    void *stream;
    // The table that `PlugbayKernel.native_interface` names, or null.
    const void *native;
    // The attributes, in the form's order, with defaults filled in. None is null.
    const PlugbayAttribute *const *attributes;
    // The inputs, in the form's order. An optional one that was left out is null or past the count.
    const PlugbayTensor *const *inputs;
    // The outputs. In `compute` they are allocated, contiguous unless the form or a flag says
    // otherwise, and hold anything; at least one is not empty. Elsewhere, and with
    // `PLUGBAY_KERNEL_DEFINES_OUTPUTS`, they are descriptions. In `PlugbayOp.infer` all are null.
    const PlugbayTensor *const *outputs;
    // In `compute`, the memory that `create` got from `allocate`, in that order, for reading.
    const PlugbayTensor *const *retained;
    // The length of `attributes`.
    uint32_t attribute_count;
    // The length of `inputs`.
    uint32_t input_count;
    // The length of `outputs`.
    uint32_t output_count;
    // The length of `retained`.
    uint32_t retained_count;
    // 0, or the one bit of `PlugbayKernel.in_place_inputs` whose input is the very same memory as
    // output 0, element for element.
    uint64_t in_place;
    // For a kernel with `PLUGBAY_KERNEL_FAULTS`, in `compute`: one zeroed `uint32_t` on the device.
    // Work that meets bad data stays in bounds, carries on, and stores a `PLUGBAY_FAULT_` value
    // here. The host reports it when a result that depends on this call is read. Otherwise null.
    const PlugbayTensor *fault;
    // Gives a vector of `count` elements on the device, with any content. From `compute` it
    // is scratch, kept until the call's work has finished. From `create` it is kept until `destroy`,
    // and comes back in `retained`. The host frees it. May block. Null elsewhere.
    PlugbayError *(*allocate)(const PlugbayCall *call,
                              PlugbayDType dtype,
                              uint64_t count,
                              const PlugbayTensor **memory);
    // States the type and shape of an output, once for each. In `PlugbayOp.infer` sizes may be -1
    // and `output` is ignored. In the `compute` of a kernel with `PLUGBAY_KERNEL_DEFINES_OUTPUTS`,
    // the host allocates the output and sets `*output`; that may block. Null elsewhere.
    PlugbayError *(*define_output)(const PlugbayCall *call,
                                   uint32_t index,
                                   PlugbayDType dtype,
                                   uint64_t rank,
                                   const int64_t *shape,
                                   const PlugbayTensor **output);
};

// The kernel follows its inputs' strides. Without this the host makes them contiguous first,
// broadcast ones included, which takes a `Copy`.
#define PLUGBAY_KERNEL_STRIDED 1
// The kernel wants `PlugbayCall.fault`. One on a synchronous device can return an error instead.
#define PLUGBAY_KERNEL_FAULTS 2
// `compute` calls `define_output` for every output. Required where shapes depend on the data.
#define PLUGBAY_KERNEL_DEFINES_OUTPUTS 4
// Since 1.1. `compute` does nothing but queue work on the call's stream, and what it queues does
// not depend on when it is called. It may then be recorded: see `PlugbayRecorder`.
#define PLUGBAY_KERNEL_RECORDABLE 8
// Since 1.1, with `PLUGBAY_KERNEL_STRIDED`. Output 0 may be channels-last: it has no gaps, and
// axis 1 is its innermost. A convolution's is so from rank 3. That of a pool or an elementwise op
// is so when an input is, as is a Concat's result if `Copy` has this flag. For other ops it means
// nothing.
#define PLUGBAY_KERNEL_CHANNELS_LAST 16
// Since 1.1, for a kernel that passes its node on to another host. It gets the node as it stands,
// and not as the form presents it: inputs and outputs have their own shapes, nothing is broadcast,
// and the attributes are those that differ from their defaults.
#define PLUGBAY_KERNEL_UNARRANGED 32

// Runs one form of one op on one kind of device. Only `compute` is required. Every slot may be
// called from several threads at once.
struct PlugbayKernel {
    // `sizeof(PlugbayKernel)`.
    uint64_t struct_size;
    // The op's domain. Empty for ONNX's.
    PlugbayStr domain;
    // The op's name.
    PlugbayStr op;
    // The number of the form, or 0 for the op's first. A host that lacks it never uses the kernel.
    uint32_t form;
    // `PLUGBAY_KERNEL_` flags.
    uint32_t flags;
    // The kind of device.
    PlugbayStr device_kind;
    // The native interface that the kernel works through, such as `host.v1`. If empty, it is used
    // only on its own plugin's devices. For `host.v1` the host first waits for queued work.
    PlugbayStr native_interface;
    // The kernel is used only if each input and output has one of these types, apart from
    // host-valued ones and those whose type the form fixes.
    const PlugbayDType *dtypes;
    // The length of `dtypes`. At least 1.
    uint64_t dtype_count;
    // Bit `i` lets the host use input `i`'s memory for output 0, if both have one type and shape.
    uint64_t in_place_inputs;
    // Passed to `supports` and `create`; and to `compute` if there is no `create`. The plugin owns it.
    void *state;
    // Does the work, or queues it on `call->stream`. Blocks only on a synchronous device.
    PlugbayError *(*compute)(void *state, const PlugbayCall *call);
    // Accepts a node by returning null, which covers every value of its unknown sizes; or declines
    // it with UNIMPLEMENTED and the reason, and the host finds another way. Arguments are
    // descriptions. Should not block. If null, every node with the right types is accepted.
    PlugbayError *(*supports)(void *state, const PlugbayCall *call);
    // Prepares an accepted node for a device, once, whatever shapes come later. Inputs that are
    // constant are lent with their data, and the rest are descriptions. `*node_state` goes to
    // `compute` in place of `state`, and is shared by concurrent calls. Setting bit `i` of
    // `*consumed` lets the host free constant input `i`, which `compute` then gets as a
    // description. The host waits for any work queued here. May block. If null, nothing is called.
    PlugbayError *(*create)(void *state,
                            const PlugbayCall *call,
                            void **node_state,
                            uint64_t *consumed);
    // Frees what a successful `create` made, once all work that uses it has finished. May block.
    // If null, nothing is called.
    void (*destroy)(void *node_state);
};

// The outputs depend on nothing but the inputs and attributes, and the op has no other effect. The
// host may then compute it ahead of time, or drop it when nothing uses it.
#define PLUGBAY_OP_PURE 1

// One form of an op that a plugin adds. Kernels for it are registered like any other.
struct PlugbayOp {
    // `sizeof(PlugbayOp)`.
    uint64_t struct_size;
    // The domain, such as `com.example`. ONNX's domains and `plugbay` are taken.
    PlugbayStr domain;
    // The op's name.
    PlugbayStr name;
    // The first version of the domain that has this form. 0 means 1.
    uint32_t form;
    // `PLUGBAY_OP_` flags.
    uint32_t flags;
    // How many inputs a node must give.
    uint32_t required_inputs;
    // How many more it may give.
    uint32_t optional_inputs;
    // How many outputs there are. At least 1.
    uint32_t output_count;
    // The length of `attributes`.
    uint32_t attribute_count;
    // The attributes, in the order that calls have them.
    const PlugbayAttribute *const *attributes;
    // Bit `i` makes input `i` host-valued: callbacks get it contiguous, through `data`.
    uint64_t host_inputs;
    // Passed to `infer`. The plugin owns it.
    void *state;
    // Checks the inputs, and calls `call->define_output` for every output. Inputs are descriptions;
    // a host-valued one has `data` if its value is known yet. Any thread, several at once; should
    // not block. Required.
    PlugbayError *(*infer)(void *state, const PlugbayCall *call);
    // The cases that `plugbay check` holds the op's kernels to, as JSON. May be empty, which that
    // check counts as a failure. `attributes` may be left out, and `null` is an omitted input:
    // `[{"attributes": {"alpha": 2.0}, "inputs": [{"dtype": "float32", "shape": [2], "values":
    // [1, 2]}], "outputs": [{"dtype": "float32", "shape": [2], "values": [2, 4]}]}]`.
    PlugbayStr examples;
};

// =================================================================================================
// Recording a device's launches once, and replaying them.
// =================================================================================================

// Since 1.1. The extension `record.v1`: the device can record launches and queue them again as one,
// as CUDA graphs and command buffers do. It needs streams, `copy` within one instance, and every
// slot here; without one of those the host records nothing.
//
// When a model keeps getting inputs of one shape, the host calls `begin`, then `compute` for a run
// of kernels that have `PLUGBAY_KERNEL_RECORDABLE`, then `end`, all on one thread. Those calls
// must have no effect but to be recorded. A replay does their work with the same memory, shapes,
// attributes and host-valued inputs, on whatever that memory holds by then. So a recording must
// copy all but the memory, and must not need the stream that made it. Scratch from
// `PlugbayCall.allocate` lasts as long as the recording, and its later calls may get the same. The
// host copies each run's inputs to the recorded memory, and its results from it. If any of this
// fails, and the device is not lost, the host launches the kernels one by one as before.
//
// Any thread may call any slot, and several at once. During a recording the host may allocate, free
// and wait, on that thread too, but gives the recording's stream to no other slot. On CUDA, that
// takes the relaxed mode of capture.
struct PlugbayRecorder {
    // `sizeof(PlugbayRecorder)`.
    uint64_t struct_size;
    // The host records only where that saves it this many launches for each copy in or out that
    // it adds. With 0 it records all that it can.
    uint64_t launches_per_copy;
    // Makes a stream that records. The host passes it only as `PlugbayCall.stream`, and to `end`.
    // May block.
    PlugbayError *(*begin)(void *device, void **stream);
    // Makes a recording of a stream from `begin`, and destroys that stream even if this fails. It
    // is also called after a kernel has failed, and its result is then destroyed unused. The host
    // owns the recording until `destroy`. May block.
    PlugbayError *(*end)(void *device, void *stream, void **recording);
    // Queues the recorded work, in its order, on a stream from `stream_create`. One recording is
    // always replayed on one stream, one call at a time, perhaps while earlier replays are still
    // queued. Should not block.
    PlugbayError *(*replay)(void *device, void *stream, void *recording);
    // Destroys a recording whose replays have finished, or whose device is lost. The memory and
    // the node states that it names may be gone already. May block.
    void (*destroy)(void *device, void *recording);
};

// =================================================================================================
// Compilers, which take whole parts of a graph as ONNX.
// =================================================================================================

// Since 1.1. One node that the host offers to a compiler. The host makes it; it and all that it
// points to last until the call returns.
struct PlugbayGraphNode {
    // `sizeof(PlugbayGraphNode)`.
    uint64_t struct_size;
    // The op's domain. Empty for ONNX's; otherwise it is an op that a plugin has registered.
    PlugbayStr domain;
    // The op's name. It has the meaning that ONNX gives it at `PlugbayCompiler.opset`.
    PlugbayStr op;
    // The attributes that have a value, given or by default, in any order. Only `model` has those
    // that are tensors or lists of strings.
    const PlugbayAttribute *const *attributes;
    // Descriptions of the inputs, with null for one that is left out. They have
    // `PLUGBAY_TENSOR_CONSTANT` and `PLUGBAY_TENSOR_FROM_SHAPES` where those hold, and a constant
    // of under 1,024 bytes has `data`.
    const PlugbayTensor *const *inputs;
    // Descriptions of the outputs.
    const PlugbayTensor *const *outputs;
    // The length of `attributes`.
    uint32_t attribute_count;
    // The length of `inputs`.
    uint32_t input_count;
    // The length of `outputs`.
    uint32_t output_count;
    // As in `PlugbayGraph`.
    PlugbayDType precision;
    // A serialized ONNX model of this node alone, for asking an SDK. The constants that have `data`
    // are its initializers, and the other inputs are its inputs.
    PlugbayStr model;
};

// Since 1.1. A large initializer of a `PlugbayGraph`.
struct PlugbayWeight {
    // `sizeof(PlugbayWeight)`.
    uint64_t struct_size;
    // Its name in the model.
    PlugbayStr name;
    // Its type and shape, with its contiguous elements at `data`. Never write to them.
    const PlugbayTensor *tensor;
};

// Since 1.1. A part of a model, made only of nodes that the compiler has accepted. The host makes
// it; it and all that it points to last until the call returns.
struct PlugbayGraph {
    // `sizeof(PlugbayGraph)`.
    uint64_t struct_size;
    // A serialized ONNX model at `PlugbayCompiler.opset`, which the host has written. Its nodes are
    // in order and hold no graphs. Every value has a type and a rank. Each of its inputs is read,
    // and each output is a different result of a node. An initializer of 1,024 bytes or more is in
    // `weights`, and is external data whose `location` is `*/_ORT_MEM_ADDR_/*` and whose `offset`
    // is its address, which some SDKs read as it is. There is no other external data.
    PlugbayStr model;
    // The initializers whose data is not in `model`.
    const PlugbayWeight *const *weights;
    // Descriptions of the model's inputs, in order. There is at least one.
    const PlugbayTensor *const *inputs;
    // Descriptions of the model's outputs, in order. There is at least one.
    const PlugbayTensor *const *outputs;
    // The length of `weights`.
    uint32_t weight_count;
    // The length of `inputs`.
    uint32_t input_count;
    // The length of `outputs`.
    uint32_t output_count;
    // The type in which the user allows float32 to be computed: float32 itself, unless they asked
    // for float16 or bfloat16. Inputs and outputs keep their types.
    PlugbayDType precision;
};

// Since 1.1. Collects what `PlugbayCompiler.save` writes. The host makes it.
struct PlugbayByteSink {
    // `sizeof(PlugbayByteSink)`.
    uint64_t struct_size;
    // Appends `length` bytes. One call at a time, before `save` returns. If it fails, return its
    // error. May block; never null.
    PlugbayError *(*write)(const PlugbayByteSink *sink, const void *data, uint64_t length);
};

// The compiler needs every size. The host compiles a part for each shape that its inputs come in,
// and folds its arithmetic on shapes into constants.
#define PLUGBAY_COMPILER_FIXED_SHAPES 1
// `PlugbayGraph.model` is to hold all its data, for an SDK that takes one file. That costs a copy,
// and a part of over 2 GiB then falls back.
#define PLUGBAY_COMPILER_INLINE_WEIGHTS 2
// An executable goes on reading the `data` of its graph's `weights`, so the host keeps that memory
// until `destroy`. Without this it is freed, and the weights are held once.
#define PLUGBAY_COMPILER_KEEPS_WEIGHTS 4
// `run` wants `PlugbayCall.fault`. On a synchronous device it can return an error instead.
#define PLUGBAY_COMPILER_FAULTS 8

// Since 1.1. The extension `compiler.v1`: the device compiles ONNX graphs. `opset`, `supports`,
// `compile` and `run` are required, and the device does not open without them.
//
// The host offers each node of a model to `supports`, and writes a declined one as other ops if it
// can. It groups what was accepted into parts, each of which can run in one call, and gives those to
// `compile`. The rest goes to the device's kernels, or to the CPU. If a part cannot be compiled,
// its nodes go that way too, and the user is told.
//
// With `fingerprint`, `save` and `load`, the host keeps executables in a cache on disk. It gives
// `load` only what `save` wrote, whole, for the same graph, weights, precision, plugin binary,
// options and fingerprint.
//
// Any thread may call any slot, and several at once, even with one executable.
struct PlugbayCompiler {
    // `sizeof(PlugbayCompiler)`.
    uint64_t struct_size;
    // The version of ONNX's opset that graphs are to be written in: at least 13. A host that knows
    // only older ones uses its newest.
    uint32_t opset;
    // `PLUGBAY_COMPILER_` flags.
    uint32_t flags;
    // Accepts a node by returning null, or declines it with UNIMPLEMENTED and the reason. Accept
    // only what gives ONNX's result, or an error, for every input and every value of the unknown
    // sizes. With `PLUGBAY_COMPILER_FIXED_SHAPES`, it is asked again once those are known. The host
    // may take an answer to hold for every node like it. May block briefly.
    PlugbayError *(*supports)(void *device, const PlugbayGraphNode *node);
    // Compiles a part. `*executable` may be any value, and the host owns it until `destroy`. Poll
    // `context`. May block.
    PlugbayError *(*compile)(void *device,
                             const PlugbayContext *context,
                             const PlugbayGraph *graph,
                             void **executable);
    // Runs a part, or queues it on `call->stream`, as the `compute` of a kernel with
    // `PLUGBAY_KERNEL_DEFINES_OUTPUTS` does: it gets each output from `call->define_output`. The
    // inputs are the graph's, contiguous and on the device, and may be empty.
    PlugbayError *(*run)(void *executable, const PlugbayCall *call);
    // Frees an executable, once all its work has finished. May block. If null, nothing is called.
    void (*destroy)(void *executable);
    // Gives bytes that differ whenever a saved executable would not suit: the SDK's version and the
    // hardware, say. They last until the device is closed. Does not block. If null, or if it gives
    // none, nothing is cached.
    void (*fingerprint)(void *device, PlugbayStr *fingerprint);
    // Writes an executable to `sink`, before its first run. If it fails, the executable is used and
    // not cached; with UNIMPLEMENTED, silently. May block. If null, nothing is cached.
    PlugbayError *(*save)(void *device, void *executable, const PlugbayByteSink *sink);
    // As `compile`, from what `save` wrote for this graph, which is lent for the call. It need not
    // hold the weights, since `graph` has them. If it fails, the host calls `compile`. May block.
    // If null, nothing is cached.
    PlugbayError *(*load)(void *device,
                          const PlugbayContext *context,
                          const PlugbayGraph *graph,
                          PlugbayStr saved,
                          void **executable);
};

// =================================================================================================
// Devices that are somewhere else: opening one by its address, and handing it whole models.
// =================================================================================================

// Since 1.1. Opens the devices that users name by an address, as in `grpc://HOST:PORT/cuda:0`.
struct PlugbayConnector {
    // `sizeof(PlugbayConnector)`.
    uint64_t struct_size;
    // What stands before `://`. Lower-case letters, digits, `-` and `_`, starting with a letter.
    PlugbayStr scheme;
    // Passed to `connect`. The plugin owns it, and it outlasts all that `connect` registers.
    void *state;
    // An init for one address. `host` is a new table, with the plugin's options and with the whole
    // address as the option `#address`. Call `declare`, then register one kind of device, with any
    // kernels and ops. The host opens the kind's first device, and only that device sees them. Its
    // name is the address without its user part, where a secret may stand. The host connects again
    // once the device is lost. May block. Required.
    PlugbayError *(*connect)(void *state, const PlugbayHost *host);
};

// A node that would run on the other host's CPU, in place of the device, is an error.
#define PLUGBAY_MODEL_STRICT 1
// The plan will never run, so nothing need be compiled or put on the device. Weights may then lack
// their `data`. If the plan fails, the host tries again with all of it.
#define PLUGBAY_MODEL_DRY 2

// Since 1.1. A whole model. The host makes it; it and all that it points to last until the call
// returns.
struct PlugbayModel {
    // `sizeof(PlugbayModel)`.
    uint64_t struct_size;
    // A serialized ONNX model with its own opsets, subgraphs and functions, and no external data.
    PlugbayStr model;
    // The large initializers. `model` has each as an input with no initializer. A dtype may have 4
    // bits, two to a byte, and the input's then has 8.
    const PlugbayWeight *const *weights;
    // The names of the inputs that each run gives, in order. Other inputs keep their initializers.
    const PlugbayStr *inputs;
    // The length of `weights`.
    uint32_t weight_count;
    // The length of `inputs`.
    uint32_t input_count;
    // `PLUGBAY_MODEL_` flags.
    uint32_t flags;
    // As in `PlugbayGraph`.
    PlugbayDType precision;
};

// Since 1.1. The extension `remote.v1`: another host does the device's work, and each wait for it
// is a round trip. Every slot is required, and the device has no streams.
//
// Its `write` and its kernels may return before their work is done, as long as that takes effect
// in order, and they have copied what they need. If it then fails, `read` gives the error for the
// memory that it was to write, and for all that is computed from that. So the host never uses
// memory for a second tensor, except to replace the whole of it, and the device lists
// `PLUGBAY_DEVICE_OWN_POOL`.
//
// The host gives a model to `plan` unless the model needs something that only this host has. It
// then plans the model itself, with the device's kernels. Any thread may call any slot, and
// several at once.
struct PlugbayRemote {
    // `sizeof(PlugbayRemote)`.
    uint64_t struct_size;
    // Fails if the device is known to be lost. Does not block.
    PlugbayError *(*status)(void *device);
    // Waits for all the work so far. Fails only if it is cancelled or the device is lost.
    PlugbayError *(*synchronize)(void *device, const PlugbayContext *context);
    // As the kind's `read`, in whose place the host calls it. It may have hours of queued work to
    // wait for, so it can be cancelled.
    PlugbayError *(*read)(void *device,
                          const PlugbayContext *context,
                          void *handle,
                          uint64_t offset,
                          void *target,
                          uint64_t length);
    // Has the other host plan a model. The host owns `*plan` until `destroy`. May block.
    PlugbayError *(*plan)(void *device,
                          const PlugbayContext *context,
                          const PlugbayModel *model,
                          void **plan);
    // Writes how each node runs, as the JSON array `nodes` of `plugbay run --explain --json`.
    // May block.
    PlugbayError *(*report)(void *plan, const PlugbayByteSink *sink);
    // Runs a plan. The call's inputs are on the device, with any strides. Its outputs are null, and
    // each comes from `call->define_output`. May block.
    PlugbayError *(*run)(void *plan, const PlugbayContext *context, const PlugbayCall *call);
    // Frees a plan. May block.
    void (*destroy)(void *plan);
};

// =================================================================================================
// Filesystems: URI schemes, their entries, readers and writers.
// =================================================================================================

// A URI, split but otherwise as it was typed: nothing in it is a wildcard, and only `file://` has
// had percent escapes decoded. The host makes it.
struct PlugbayLocation {
    // `sizeof(PlugbayLocation)`.
    uint64_t struct_size;
    // What stands between `://` and the next `/`: a bucket or a host. For a layered scheme, the
    // URI before the last `!/`. Empty for a plain path.
    PlugbayStr authority;
    // The rest, with its leading `/` and any trailing one. Empty or `/` for the root. Only a plain
    // path can be relative.
    PlugbayStr path;
};

// Neither a file nor a directory: a socket, say, or a link that leads nowhere.
#define PLUGBAY_KIND_OTHER 0
// A file.
#define PLUGBAY_KIND_FILE 1
// A directory, or a prefix that has objects under it.
#define PLUGBAY_KIND_DIRECTORY 2

// The entry is a link, and the other fields describe what it leads to. The host's walks do not
// descend through it.
#define PLUGBAY_ENTRY_LINK 1
// `size` means nothing: the file must be read to its end to find out.
#define PLUGBAY_ENTRY_SIZE_UNKNOWN 2
// From `open_reader`, a hint: reading this file out of order is slow, as on a server that ignores
// ranges. The host then does not split its own reads of it among threads.
#define PLUGBAY_ENTRY_SEQUENTIAL 4
// Since 1.1. The directory is kept by an object, such as the key `d/`, that holds `size` bytes. No
// reader can reach them, so the host will not move the directory.
#define PLUGBAY_ENTRY_MARKER_HAS_CONTENT 8

// A move must keep this property or fail. A writer that cannot store it, and give it back from
// `read_metadata`, answers FAILED_PRECONDITION with the key in its message, and publishes nothing.
// Any other property that a writer does not know or cannot store is dropped.
#define PLUGBAY_PROPERTY_ESSENTIAL 1

// One item of an entry's metadata. The keys `content-type`, `content-encoding`, `content-language`,
// `content-disposition` and `cache-control` mean what the HTTP headers do. `user.NAME` is what a
// user attached: an object's custom metadata, or an extended attribute. `SCHEME.NAME`, such as
// `file.mode` or `gs.acl`, means what that scheme's plugin says. Since 1.1. Frozen.
struct PlugbayProperty {
    // UTF-8. No two of one entry are equal.
    PlugbayStr key;
    // Any bytes.
    PlugbayStr value;
    // `PLUGBAY_PROPERTY_` flags.
    uint64_t flags;
};

// Describes a file or directory.
struct PlugbayEntry {
    // `sizeof(PlugbayEntry)`.
    uint64_t struct_size;
    // A `PLUGBAY_KIND_` value.
    uint32_t kind;
    // `PLUGBAY_ENTRY_` flags.
    uint32_t flags;
    // In a listing, the path from the listed directory, with no trailing `/`. Otherwise unused.
    PlugbayStr name;
    // A file's size in bytes.
    uint64_t size;
    // When it last changed, in nanoseconds since 1970 UTC, or 0 if unknown.
    int64_t modified;
    // With `PLUGBAY_FS_VERSIONS`, a token that changes whenever a file's content does. Else empty.
    PlugbayStr version;
    // With `PLUGBAY_FS_IDENTITIES`, a token that two locations of the scheme share exactly when they
    // are the same entry. The host uses it never to copy a file onto itself. Else empty.
    PlugbayStr identity;
    // Since 1.1. From `read_metadata`, `commit_version` and `copy_version`: the token to give to
    // `remove_version` and `copy_version`, where `version` is too coarse for them because it stays
    // when the metadata changes or the same bytes are written again. If empty, they get `version`.
    PlugbayStr revision;
    // Since 1.1. From `read_metadata`, the entry's metadata. Otherwise unused.
    const PlugbayProperty *properties;
    // Since 1.1. The number of `properties`.
    uint64_t property_count;
};

// Collects entries. The caller makes it; use it from one thread at a time, until the call that
// was given it returns. Both slots copy what they are given, and neither blocks or is null.
struct PlugbayEntrySink {
    // `sizeof(PlugbayEntrySink)`.
    uint64_t struct_size;
    // Takes one entry.
    void (*add)(const PlugbayEntrySink *sink, const PlugbayEntry *entry);
    // Says that a listing goes on: the host calls `list` again with this token, which is not empty.
    void (*more)(const PlugbayEntrySink *sink, PlugbayStr page_token);
};

// List everything below the directory. Files must be given; a directory must be only if it is
// empty. Set only with `PLUGBAY_FS_LIST_RECURSIVE`.
#define PLUGBAY_LIST_RECURSIVE 1
// A hint: the host needs only each entry's name, kind and link flag.
#define PLUGBAY_LIST_NAMES_ONLY 2

// Asks for one page of a listing. The host makes it.
struct PlugbayListRequest {
    // `sizeof(PlugbayListRequest)`.
    uint64_t struct_size;
    // `PLUGBAY_LIST_` flags.
    uint64_t flags;
    // A hint: the host will drop entries whose names do not start with this.
    PlugbayStr prefix;
    // Empty for the first page; then what the last page gave to `more`.
    PlugbayStr page_token;
    // Since 1.1, and set only with `PLUGBAY_FS_REMOVE_TREE`. Unless empty, the identity that the
    // directory had in its parent's listing. If what was opened has another, a link has taken its
    // place, and the answer is ABORTED.
    PlugbayStr identity;
};

// Nothing shows until `commit`, and then the whole new content does. Until then, and after a
// failure, the old content stays.
#define PLUGBAY_WRITE_REPLACE 1
// As REPLACE, but ALREADY_EXISTS, at the latest from `commit`, if the name is taken.
#define PLUGBAY_WRITE_CREATE_NEW 2
// Creates or empties the file. What is written shows by each `flush`.
#define PLUGBAY_WRITE_TRUNCATE 3
// Creates the file or adds to its end. What is written shows by each `flush`. If another writer
// appends meanwhile, both additions survive or one writer gets ABORTED.
#define PLUGBAY_WRITE_APPEND 4
// Since 1.1, and set only with `PLUGBAY_FS_METADATA` or `PLUGBAY_FS_REMOVE_VERSION`. The entry is
// the target of a move, so it takes all of `properties`, and nothing from a file that it replaces.
// A `remove_version` that is on its way to that file must not be able to take this one, even if
// the two hold the same bytes.
#define PLUGBAY_WRITE_MOVE 1

// Asks for a writer. The host makes it.
struct PlugbayWriteRequest {
    // `sizeof(PlugbayWriteRequest)`.
    uint64_t struct_size;
    // A hint: about how many bytes will be written, or 0 if unknown.
    uint64_t size_hint;
    // A `PLUGBAY_WRITE_` value that the scheme has the capability for.
    uint32_t mode;
    // `PLUGBAY_WRITE_MOVE`, or 0.
    uint32_t flags;
    // Since 1.1, and set only with `PLUGBAY_FS_METADATA`, for REPLACE and CREATE_NEW. The metadata
    // of the source, which may be on any scheme. It shows together with the content. Without
    // `PLUGBAY_WRITE_MOVE` none is essential, and the entry takes only what a plain copy should.
    const PlugbayProperty *properties;
    // Since 1.1. The number of `properties`.
    uint64_t property_count;
};

// `list` works.
#define PLUGBAY_FS_LIST 0x1
// `list` honours `PLUGBAY_LIST_RECURSIVE`. Without it the host lists each directory in turn.
#define PLUGBAY_FS_LIST_RECURSIVE 0x2
// Files have `PlugbayEntry.version`.
#define PLUGBAY_FS_VERSIONS 0x4
// Entries have `PlugbayEntry.identity`.
#define PLUGBAY_FS_IDENTITIES 0x8
// When a file is replaced, a reader that was open gives the old content or an error, never a mix.
#define PLUGBAY_FS_PINNED_READS 0x10
// `read_ranges` works.
#define PLUGBAY_FS_READ_RANGES 0x20
// `map` and `unmap` work.
#define PLUGBAY_FS_MAP 0x40
// `open_writer` takes `PLUGBAY_WRITE_REPLACE`.
#define PLUGBAY_FS_REPLACE 0x80
// `open_writer` takes `PLUGBAY_WRITE_CREATE_NEW`.
#define PLUGBAY_FS_CREATE_NEW 0x100
// `open_writer` takes `PLUGBAY_WRITE_TRUNCATE`.
#define PLUGBAY_FS_TRUNCATE 0x200
// `open_writer` takes `PLUGBAY_WRITE_APPEND`.
#define PLUGBAY_FS_APPEND 0x400
// `remove` works.
#define PLUGBAY_FS_REMOVE 0x800
// `remove_many` works.
#define PLUGBAY_FS_REMOVE_MANY 0x1000
// `make_directory` works.
#define PLUGBAY_FS_MAKE_DIRECTORY 0x2000
// `rename` works.
#define PLUGBAY_FS_RENAME 0x4000
// Nobody ever sees a `rename` half done.
#define PLUGBAY_FS_ATOMIC_RENAME 0x8000
// `copy` works.
#define PLUGBAY_FS_COPY 0x10000
// As in an object store: a file can be written with no parent directory, and a directory that
// `make_directory` did not make vanishes with its last file. Such a scheme need not spend requests
// on parents: a path below a file may be NOT_FOUND, and making an entry below a file, or a file at
// a directory's name, may succeed if both entries survive.
#define PLUGBAY_FS_IMPLICIT_DIRECTORIES 0x20000
// The scheme reads out of another file: in `zip://gs://b/a.zip!/m.onnx` the authority is
// `gs://b/a.zip`, for `PlugbayHost.open_uri`. `open` cannot clear this one.
#define PLUGBAY_FS_LAYERED 0x40000
// Since 1.1. `remove_version` works. It needs `PLUGBAY_FS_VERSIONS`.
#define PLUGBAY_FS_REMOVE_VERSION 0x80000
// Since 1.1. `read_metadata` works, and `open_writer` heeds `PlugbayWriteRequest.properties`.
#define PLUGBAY_FS_METADATA 0x100000
// Since 1.1. `remove_tree` works, and `list` heeds `PlugbayListRequest.identity`.
#define PLUGBAY_FS_REMOVE_TREE 0x200000

// A URI scheme. The scheme `file` also serves plain paths.
//
// `stat`, `open_reader` and `read` are required. Any other slot is required by the capability
// that names it, and is never called without that capability. The host builds glob, walk,
// recursive mkdir and delete, buffering, and copies and moves across schemes from these.
//
// Every slot may block. Every slot may be called from several threads at once, on one reader too;
// only calls on one writer come one at a time. A missing entry or parent is NOT_FOUND. The wrong
// kind of entry, a file used as a parent, or a directory that is not empty is FAILED_PRECONDITION.
struct PlugbayFilesystem {
    // `sizeof(PlugbayFilesystem)`.
    uint64_t struct_size;
    // Lower-case letters, digits, `+`, `-`, `.` and `_`, starting with a letter.
    PlugbayStr scheme;
    // `PLUGBAY_FS_` flags.
    uint64_t capabilities;
    // Passed to `open`. The plugin owns it.
    void *state;
    // Makes an instance, with the options in `host`, which owns all its threads, locks and
    // sockets. `*filesystem` may be any value, and is passed to the slots below. It may clear bits
    // of `*capabilities` that those options rule out. It cannot be cancelled, so leave connecting
    // to the first call that has a context. If null, `state` is the instance.
    PlugbayError *(*open)(void *state,
                          const PlugbayHost *host,
                          uint64_t *capabilities,
                          void **filesystem);
    // Destroys what `open` made, after all its readers and writers. If null, nothing is called.
    void (*close)(void *filesystem);
    // Gives `sink` one entry. A link that leads nowhere is an entry, not an error.
    PlugbayError *(*stat)(void *filesystem,
                          const PlugbayContext *context,
                          const PlugbayLocation *location,
                          const PlugbayEntrySink *sink);
    // Opens a file, and gives `sink` one entry for what was opened. The host owns `*reader` until
    // `close_reader`.
    PlugbayError *(*open_reader)(void *filesystem,
                                 const PlugbayContext *context,
                                 const PlugbayLocation *location,
                                 const PlugbayEntrySink *sink,
                                 void **reader);
    // Reads up to `length` bytes, never 0, from `offset`, and sets `*count`. A short count is
    // fine: the host asks again. A count of 0 means that `offset` is at or past the end.
    PlugbayError *(*read)(void *reader,
                          const PlugbayContext *context,
                          uint64_t offset,
                          void *buffer,
                          uint64_t length,
                          uint64_t *count);
    // Destroys a reader, after its mappings. If null, nothing is called.
    void (*close_reader)(void *reader);
    // Fills each of `count` separate buffers with the whole of its range, in any order or at once.
    // No range is empty. One that passes the end is OUT_OF_RANGE. Without it the host calls `read`.
    PlugbayError *(*read_ranges)(void *reader,
                                 const PlugbayContext *context,
                                 const PlugbayRange *ranges,
                                 void *const *buffers,
                                 uint64_t count);
    // Sets `*content` to the whole file, read-only in memory until `unmap` gets `*mapping`. Without
    // it, or on UNIMPLEMENTED, the host reads the file.
    PlugbayError *(*map)(void *reader,
                         const PlugbayContext *context,
                         PlugbayStr *content,
                         void **mapping);
    // Releases what `map` made.
    void (*unmap)(void *mapping);
    // Gives `sink` one page of a directory's entries, in any order and without `.` and `..`. A
    // page may be empty, or may be the whole listing.
    PlugbayError *(*list)(void *filesystem,
                          const PlugbayContext *context,
                          const PlugbayLocation *location,
                          const PlugbayListRequest *request,
                          const PlugbayEntrySink *sink);
    // Starts writing a file. The host owns `*writer` until `close_writer`. Any capability to write
    // requires this, `write`, `commit` and `close_writer`.
    PlugbayError *(*open_writer)(void *filesystem,
                                 const PlugbayContext *context,
                                 const PlugbayLocation *location,
                                 const PlugbayWriteRequest *request,
                                 void **writer);
    // Takes between 1 and `length` bytes, never 0, and sets `*count`; the host offers the rest
    // again. After any error from a writer, the host only closes it.
    PlugbayError *(*write)(void *writer,
                           const PlugbayContext *context,
                           const void *data,
                           uint64_t length,
                           uint64_t *count);
    // Makes what a TRUNCATE or APPEND writer has taken visible. If null, `write` already does.
    PlugbayError *(*flush)(void *writer, const PlugbayContext *context);
    // Makes everything written visible and, for REPLACE and CREATE_NEW, durable. Only
    // `close_writer` follows.
    PlugbayError *(*commit)(void *writer, const PlugbayContext *context);
    // Destroys a writer. With no successful `commit` before it, this is an abort: a REPLACE or
    // CREATE_NEW writer leaves no trace.
    void (*close_writer)(void *writer);
    // Removes a file, an empty directory, or a link (never what it leads to).
    PlugbayError *(*remove)(void *filesystem,
                            const PlugbayContext *context,
                            const PlugbayLocation *location);
    // Removes `count` files of one authority, in any order or at once. A missing one is no error.
    // Without it the host calls `remove`.
    PlugbayError *(*remove_many)(void *filesystem,
                                 const PlugbayContext *context,
                                 const PlugbayLocation *const *locations,
                                 uint64_t count);
    // Makes one directory. ALREADY_EXISTS if there is any entry of that name.
    PlugbayError *(*make_directory)(void *filesystem,
                                    const PlugbayContext *context,
                                    const PlugbayLocation *location);
    // Moves an entry, replacing a file at `target`. Without it, or on UNIMPLEMENTED (across mounts,
    // say, or for a directory), the host copies and then removes.
    PlugbayError *(*rename)(void *filesystem,
                            const PlugbayContext *context,
                            const PlugbayLocation *source,
                            const PlugbayLocation *target);
    // Copies a file, with the promise of REPLACE. Without it, or on UNIMPLEMENTED, the host reads
    // and writes.
    PlugbayError *(*copy)(void *filesystem,
                          const PlugbayContext *context,
                          const PlugbayLocation *source,
                          const PlugbayLocation *target);
    // Since 1.1. Removes a file or link only if it still is what `version` names: an entry's
    // `revision` or, if that was empty, its `version`. ABORTED if it is anything else, which stays,
    // and NOT_FOUND if there is nothing. No write may slip in between the check and the removal. An
    // empty directory that `read_metadata` gave a revision is removed in the same way. Without it
    // the host checks and then calls `remove`.
    PlugbayError *(*remove_version)(void *filesystem,
                                    const PlugbayContext *context,
                                    const PlugbayLocation *location,
                                    PlugbayStr version);
    // Since 1.1, and optional with `PLUGBAY_FS_REMOVE_VERSION`. As `commit`, and gives `sink` at most
    // one entry, whose tokens name the very version that this writer made. With none, or if this is
    // null, a move that fails cannot take the file back, and leaves it.
    PlugbayError *(*commit_version)(void *writer,
                                    const PlugbayContext *context,
                                    const PlugbayEntrySink *sink);
    // Since 1.1, and optional with `PLUGBAY_FS_REMOVE_VERSION`. Copies the file that `version` names,
    // as for `remove_version`, with all its metadata, and describes the copy as `commit_version`
    // does. ABORTED, with `target` untouched, if the source is anything else. `request` is what a
    // writer would get, REPLACE or CREATE_NEW. If null, or on UNIMPLEMENTED, the host reads and
    // writes.
    PlugbayError *(*copy_version)(void *filesystem,
                                  const PlugbayContext *context,
                                  const PlugbayLocation *source,
                                  PlugbayStr version,
                                  const PlugbayLocation *target,
                                  const PlugbayWriteRequest *request,
                                  const PlugbayEntrySink *sink);
    // Since 1.1. As `stat`, and the entry has its `properties` and any `revision`, all of one
    // version. It may be ABORTED for a file that is open for writing in place, which has no one
    // version. Without it an entry has no metadata for a copy or a move to keep.
    PlugbayError *(*read_metadata)(void *filesystem,
                                   const PlugbayContext *context,
                                   const PlugbayLocation *location,
                                   const PlugbayEntrySink *sink);
    // Since 1.1, and optional with `PLUGBAY_FS_METADATA`. As `make_directory`, for the copy of a
    // directory that has `request`'s properties. From its first instant it is no more open than
    // they say, but the caller can fill it. The mode is CREATE_NEW or, for a move onto an empty
    // directory, REPLACE: that one is then kept, and treated in the same way. A scheme with
    // `PLUGBAY_FS_IMPLICIT_DIRECTORIES` never gets REPLACE. If null, or on UNIMPLEMENTED, the host
    // does without the properties, unless one is essential.
    PlugbayError *(*make_directory_with)(void *filesystem,
                                         const PlugbayContext *context,
                                         const PlugbayLocation *location,
                                         const PlugbayWriteRequest *request);
    // Since 1.1, and optional with `PLUGBAY_FS_METADATA`. Gives the directory that a move has just
    // filled what `make_directory_with` had to leave out, such as its times, and makes it durable.
    // It is not called with `PLUGBAY_FS_IMPLICIT_DIRECTORIES`. If null, or on UNIMPLEMENTED, there
    // is nothing to do.
    PlugbayError *(*finish_directory)(void *filesystem,
                                      const PlugbayContext *context,
                                      const PlugbayLocation *location,
                                      const PlugbayWriteRequest *request);
    // Since 1.1. Removes a directory and all that is below it, and nothing else, whatever others
    // rename meanwhile. Links are removed, and never followed. FAILED_PRECONDITION for anything but
    // a directory. Without it the host lists the tree, and removes each entry by its path.
    PlugbayError *(*remove_tree)(void *filesystem,
                                 const PlugbayContext *context,
                                 const PlugbayLocation *location);
};

// =================================================================================================
// The symbol to export, and conveniences for writing a plugin in C.
// =================================================================================================

// Exports a function even from a library that is built with -fvisibility=hidden.
#if defined(_WIN32)
#define PLUGBAY_EXPORT __declspec(dllexport)
#elif defined(__GNUC__)
#define PLUGBAY_EXPORT __attribute__((visibility("default")))
#else
#define PLUGBAY_EXPORT
#endif

// Every plugin defines this. `PlugbayInit` gives its contract.
PLUGBAY_EXPORT PlugbayError *plugbay_plugin_init(const PlugbayHost *host);

// Initialises a `PlugbayStr` from a string literal, in a static initialiser too.
#define PLUGBAY_STR(literal) {"" literal, sizeof("" literal) - 1}

// Borrows a terminated string, where an expression is needed. Null gives the empty string.
static inline PlugbayStr plugbay_str(const char *text) {
    PlugbayStr borrowed = {text, text ? strlen(text) : 0};
    return borrowed;
}

// These initialise a `PlugbayDType`, in a static initialiser too. As an expression, write
// `(PlugbayDType)PLUGBAY_F32` in C and `PlugbayDType PLUGBAY_F32` in C++.
#define PLUGBAY_BOOL {PLUGBAY_DTYPE_BOOL, 8, 1}
#define PLUGBAY_I8 {PLUGBAY_DTYPE_INT, 8, 1}
#define PLUGBAY_I16 {PLUGBAY_DTYPE_INT, 16, 1}
#define PLUGBAY_I32 {PLUGBAY_DTYPE_INT, 32, 1}
#define PLUGBAY_I64 {PLUGBAY_DTYPE_INT, 64, 1}
#define PLUGBAY_U8 {PLUGBAY_DTYPE_UINT, 8, 1}
#define PLUGBAY_U16 {PLUGBAY_DTYPE_UINT, 16, 1}
#define PLUGBAY_U32 {PLUGBAY_DTYPE_UINT, 32, 1}
#define PLUGBAY_U64 {PLUGBAY_DTYPE_UINT, 64, 1}
#define PLUGBAY_F16 {PLUGBAY_DTYPE_FLOAT, 16, 1}
#define PLUGBAY_BF16 {PLUGBAY_DTYPE_BFLOAT, 16, 1}
#define PLUGBAY_F32 {PLUGBAY_DTYPE_FLOAT, 32, 1}
#define PLUGBAY_F64 {PLUGBAY_DTYPE_FLOAT, 64, 1}

// Initialises a `PlugbayField` with the place that this compiler gives a field.
#define PLUGBAY_FIELD(type, field) \
    {PLUGBAY_STR(#type "." #field), offsetof(type, field), sizeof(((type *)0)->field)}

// Initialises the array for `PlugbayPlugin.fields`:
//
//     static const PlugbayField fields[] = PLUGBAY_FIELDS;
#define PLUGBAY_FIELDS { \
    PLUGBAY_FIELD(PlugbayStr, data), \
    PLUGBAY_FIELD(PlugbayStr, length), \
    PLUGBAY_FIELD(PlugbayRange, offset), \
    PLUGBAY_FIELD(PlugbayRange, length), \
    PLUGBAY_FIELD(PlugbayDType, code), \
    PLUGBAY_FIELD(PlugbayDType, bits), \
    PLUGBAY_FIELD(PlugbayDType, lanes), \
    PLUGBAY_FIELD(PlugbayError, struct_size), \
    PLUGBAY_FIELD(PlugbayError, code), \
    PLUGBAY_FIELD(PlugbayError, flags), \
    PLUGBAY_FIELD(PlugbayError, message), \
    PLUGBAY_FIELD(PlugbayError, release), \
    PLUGBAY_FIELD(PlugbayContext, struct_size), \
    PLUGBAY_FIELD(PlugbayContext, is_cancelled), \
    PLUGBAY_FIELD(PlugbayContext, report_progress), \
    PLUGBAY_FIELD(PlugbayField, name), \
    PLUGBAY_FIELD(PlugbayField, offset), \
    PLUGBAY_FIELD(PlugbayField, size), \
    PLUGBAY_FIELD(PlugbayPlugin, struct_size), \
    PLUGBAY_FIELD(PlugbayPlugin, abi_major), \
    PLUGBAY_FIELD(PlugbayPlugin, abi_minor), \
    PLUGBAY_FIELD(PlugbayPlugin, name), \
    PLUGBAY_FIELD(PlugbayPlugin, version), \
    PLUGBAY_FIELD(PlugbayPlugin, description), \
    PLUGBAY_FIELD(PlugbayPlugin, minimum_host_minor), \
    PLUGBAY_FIELD(PlugbayPlugin, flags), \
    PLUGBAY_FIELD(PlugbayPlugin, fields), \
    PLUGBAY_FIELD(PlugbayPlugin, field_count), \
    PLUGBAY_FIELD(PlugbayPlugin, state), \
    PLUGBAY_FIELD(PlugbayPlugin, destroy), \
    PLUGBAY_FIELD(PlugbayHost, struct_size), \
    PLUGBAY_FIELD(PlugbayHost, abi_major), \
    PLUGBAY_FIELD(PlugbayHost, abi_minor), \
    PLUGBAY_FIELD(PlugbayHost, declare), \
    PLUGBAY_FIELD(PlugbayHost, error), \
    PLUGBAY_FIELD(PlugbayHost, log), \
    PLUGBAY_FIELD(PlugbayHost, option), \
    PLUGBAY_FIELD(PlugbayHost, register_option), \
    PLUGBAY_FIELD(PlugbayHost, register_device), \
    PLUGBAY_FIELD(PlugbayHost, register_kernel), \
    PLUGBAY_FIELD(PlugbayHost, register_op), \
    PLUGBAY_FIELD(PlugbayHost, register_filesystem), \
    PLUGBAY_FIELD(PlugbayHost, thread_count), \
    PLUGBAY_FIELD(PlugbayHost, parallel_for), \
    PLUGBAY_FIELD(PlugbayHost, open_uri), \
    PLUGBAY_FIELD(PlugbayHost, read_uri), \
    PLUGBAY_FIELD(PlugbayHost, close_uri), \
    PLUGBAY_FIELD(PlugbayHost, retain), \
    PLUGBAY_FIELD(PlugbayHost, release), \
    PLUGBAY_FIELD(PlugbayHost, extension), \
    PLUGBAY_FIELD(PlugbayHost, register_connector), \
    PLUGBAY_FIELD(PlugbayDeviceInfo, struct_size), \
    PLUGBAY_FIELD(PlugbayDeviceInfo, description), \
    PLUGBAY_FIELD(PlugbayDeviceInfo, total_memory), \
    PLUGBAY_FIELD(PlugbayDeviceInfo, largest_allocation), \
    PLUGBAY_FIELD(PlugbayDeviceInfo, alignment), \
    PLUGBAY_FIELD(PlugbayDeviceInfo, flags), \
    PLUGBAY_FIELD(PlugbayDeviceSink, struct_size), \
    PLUGBAY_FIELD(PlugbayDeviceSink, add), \
    PLUGBAY_FIELD(PlugbayDeviceKind, struct_size), \
    PLUGBAY_FIELD(PlugbayDeviceKind, name), \
    PLUGBAY_FIELD(PlugbayDeviceKind, state), \
    PLUGBAY_FIELD(PlugbayDeviceKind, list), \
    PLUGBAY_FIELD(PlugbayDeviceKind, open), \
    PLUGBAY_FIELD(PlugbayDeviceKind, close), \
    PLUGBAY_FIELD(PlugbayDeviceKind, allocate), \
    PLUGBAY_FIELD(PlugbayDeviceKind, deallocate), \
    PLUGBAY_FIELD(PlugbayDeviceKind, write), \
    PLUGBAY_FIELD(PlugbayDeviceKind, read), \
    PLUGBAY_FIELD(PlugbayDeviceKind, copy), \
    PLUGBAY_FIELD(PlugbayDeviceKind, stream_create), \
    PLUGBAY_FIELD(PlugbayDeviceKind, stream_destroy), \
    PLUGBAY_FIELD(PlugbayDeviceKind, stream_wait), \
    PLUGBAY_FIELD(PlugbayDeviceKind, event_record), \
    PLUGBAY_FIELD(PlugbayDeviceKind, event_poll), \
    PLUGBAY_FIELD(PlugbayDeviceKind, event_wait), \
    PLUGBAY_FIELD(PlugbayDeviceKind, event_destroy), \
    PLUGBAY_FIELD(PlugbayDeviceKind, event_elapsed), \
    PLUGBAY_FIELD(PlugbayDeviceKind, pinned_allocate), \
    PLUGBAY_FIELD(PlugbayDeviceKind, pinned_deallocate), \
    PLUGBAY_FIELD(PlugbayDeviceKind, free_memory), \
    PLUGBAY_FIELD(PlugbayDeviceKind, extension), \
    PLUGBAY_FIELD(PlugbayDeviceKind, enter), \
    PLUGBAY_FIELD(PlugbayDeviceKind, leave), \
    PLUGBAY_FIELD(PlugbayHostMemory, struct_size), \
    PLUGBAY_FIELD(PlugbayHostMemory, address), \
    PLUGBAY_FIELD(PlugbayHostMemory, adopt), \
    PLUGBAY_FIELD(PlugbayCuda, struct_size), \
    PLUGBAY_FIELD(PlugbayCuda, ordinal), \
    PLUGBAY_FIELD(PlugbayCuda, context), \
    PLUGBAY_FIELD(PlugbayCuda, stream), \
    PLUGBAY_FIELD(PlugbayCuda, address), \
    PLUGBAY_FIELD(PlugbayCuda, compile), \
    PLUGBAY_FIELD(PlugbayCuda, launch), \
    PLUGBAY_FIELD(PlugbayCuda, adopt), \
    PLUGBAY_FIELD(PlugbayCuda, order), \
    PLUGBAY_FIELD(PlugbayCuda, synchronize), \
    PLUGBAY_FIELD(PlugbayTensor, struct_size), \
    PLUGBAY_FIELD(PlugbayTensor, dtype), \
    PLUGBAY_FIELD(PlugbayTensor, flags), \
    PLUGBAY_FIELD(PlugbayTensor, rank), \
    PLUGBAY_FIELD(PlugbayTensor, shape), \
    PLUGBAY_FIELD(PlugbayTensor, strides), \
    PLUGBAY_FIELD(PlugbayTensor, handle), \
    PLUGBAY_FIELD(PlugbayTensor, offset), \
    PLUGBAY_FIELD(PlugbayTensor, data), \
    PLUGBAY_FIELD(PlugbayAttribute, struct_size), \
    PLUGBAY_FIELD(PlugbayAttribute, name), \
    PLUGBAY_FIELD(PlugbayAttribute, kind), \
    PLUGBAY_FIELD(PlugbayAttribute, flags), \
    PLUGBAY_FIELD(PlugbayAttribute, integer), \
    PLUGBAY_FIELD(PlugbayAttribute, number), \
    PLUGBAY_FIELD(PlugbayAttribute, string), \
    PLUGBAY_FIELD(PlugbayAttribute, integers), \
    PLUGBAY_FIELD(PlugbayAttribute, numbers), \
    PLUGBAY_FIELD(PlugbayAttribute, count), \
    PLUGBAY_FIELD(PlugbayCall, struct_size), \
    PLUGBAY_FIELD(PlugbayCall, host), \
    PLUGBAY_FIELD(PlugbayCall, device), \
    PLUGBAY_FIELD(PlugbayCall, stream), \
    PLUGBAY_FIELD(PlugbayCall, native), \
    PLUGBAY_FIELD(PlugbayCall, attributes), \
    PLUGBAY_FIELD(PlugbayCall, inputs), \
    PLUGBAY_FIELD(PlugbayCall, outputs), \
    PLUGBAY_FIELD(PlugbayCall, retained), \
    PLUGBAY_FIELD(PlugbayCall, attribute_count), \
    PLUGBAY_FIELD(PlugbayCall, input_count), \
    PLUGBAY_FIELD(PlugbayCall, output_count), \
    PLUGBAY_FIELD(PlugbayCall, retained_count), \
    PLUGBAY_FIELD(PlugbayCall, in_place), \
    PLUGBAY_FIELD(PlugbayCall, fault), \
    PLUGBAY_FIELD(PlugbayCall, allocate), \
    PLUGBAY_FIELD(PlugbayCall, define_output), \
    PLUGBAY_FIELD(PlugbayKernel, struct_size), \
    PLUGBAY_FIELD(PlugbayKernel, domain), \
    PLUGBAY_FIELD(PlugbayKernel, op), \
    PLUGBAY_FIELD(PlugbayKernel, form), \
    PLUGBAY_FIELD(PlugbayKernel, flags), \
    PLUGBAY_FIELD(PlugbayKernel, device_kind), \
    PLUGBAY_FIELD(PlugbayKernel, native_interface), \
    PLUGBAY_FIELD(PlugbayKernel, dtypes), \
    PLUGBAY_FIELD(PlugbayKernel, dtype_count), \
    PLUGBAY_FIELD(PlugbayKernel, in_place_inputs), \
    PLUGBAY_FIELD(PlugbayKernel, state), \
    PLUGBAY_FIELD(PlugbayKernel, compute), \
    PLUGBAY_FIELD(PlugbayKernel, supports), \
    PLUGBAY_FIELD(PlugbayKernel, create), \
    PLUGBAY_FIELD(PlugbayKernel, destroy), \
    PLUGBAY_FIELD(PlugbayOp, struct_size), \
    PLUGBAY_FIELD(PlugbayOp, domain), \
    PLUGBAY_FIELD(PlugbayOp, name), \
    PLUGBAY_FIELD(PlugbayOp, form), \
    PLUGBAY_FIELD(PlugbayOp, flags), \
    PLUGBAY_FIELD(PlugbayOp, required_inputs), \
    PLUGBAY_FIELD(PlugbayOp, optional_inputs), \
    PLUGBAY_FIELD(PlugbayOp, output_count), \
    PLUGBAY_FIELD(PlugbayOp, attribute_count), \
    PLUGBAY_FIELD(PlugbayOp, attributes), \
    PLUGBAY_FIELD(PlugbayOp, host_inputs), \
    PLUGBAY_FIELD(PlugbayOp, state), \
    PLUGBAY_FIELD(PlugbayOp, infer), \
    PLUGBAY_FIELD(PlugbayOp, examples), \
    PLUGBAY_FIELD(PlugbayRecorder, struct_size), \
    PLUGBAY_FIELD(PlugbayRecorder, launches_per_copy), \
    PLUGBAY_FIELD(PlugbayRecorder, begin), \
    PLUGBAY_FIELD(PlugbayRecorder, end), \
    PLUGBAY_FIELD(PlugbayRecorder, replay), \
    PLUGBAY_FIELD(PlugbayRecorder, destroy), \
    PLUGBAY_FIELD(PlugbayGraphNode, struct_size), \
    PLUGBAY_FIELD(PlugbayGraphNode, domain), \
    PLUGBAY_FIELD(PlugbayGraphNode, op), \
    PLUGBAY_FIELD(PlugbayGraphNode, attributes), \
    PLUGBAY_FIELD(PlugbayGraphNode, inputs), \
    PLUGBAY_FIELD(PlugbayGraphNode, outputs), \
    PLUGBAY_FIELD(PlugbayGraphNode, attribute_count), \
    PLUGBAY_FIELD(PlugbayGraphNode, input_count), \
    PLUGBAY_FIELD(PlugbayGraphNode, output_count), \
    PLUGBAY_FIELD(PlugbayGraphNode, precision), \
    PLUGBAY_FIELD(PlugbayGraphNode, model), \
    PLUGBAY_FIELD(PlugbayWeight, struct_size), \
    PLUGBAY_FIELD(PlugbayWeight, name), \
    PLUGBAY_FIELD(PlugbayWeight, tensor), \
    PLUGBAY_FIELD(PlugbayGraph, struct_size), \
    PLUGBAY_FIELD(PlugbayGraph, model), \
    PLUGBAY_FIELD(PlugbayGraph, weights), \
    PLUGBAY_FIELD(PlugbayGraph, inputs), \
    PLUGBAY_FIELD(PlugbayGraph, outputs), \
    PLUGBAY_FIELD(PlugbayGraph, weight_count), \
    PLUGBAY_FIELD(PlugbayGraph, input_count), \
    PLUGBAY_FIELD(PlugbayGraph, output_count), \
    PLUGBAY_FIELD(PlugbayGraph, precision), \
    PLUGBAY_FIELD(PlugbayByteSink, struct_size), \
    PLUGBAY_FIELD(PlugbayByteSink, write), \
    PLUGBAY_FIELD(PlugbayCompiler, struct_size), \
    PLUGBAY_FIELD(PlugbayCompiler, opset), \
    PLUGBAY_FIELD(PlugbayCompiler, flags), \
    PLUGBAY_FIELD(PlugbayCompiler, supports), \
    PLUGBAY_FIELD(PlugbayCompiler, compile), \
    PLUGBAY_FIELD(PlugbayCompiler, run), \
    PLUGBAY_FIELD(PlugbayCompiler, destroy), \
    PLUGBAY_FIELD(PlugbayCompiler, fingerprint), \
    PLUGBAY_FIELD(PlugbayCompiler, save), \
    PLUGBAY_FIELD(PlugbayCompiler, load), \
    PLUGBAY_FIELD(PlugbayConnector, struct_size), \
    PLUGBAY_FIELD(PlugbayConnector, scheme), \
    PLUGBAY_FIELD(PlugbayConnector, state), \
    PLUGBAY_FIELD(PlugbayConnector, connect), \
    PLUGBAY_FIELD(PlugbayModel, struct_size), \
    PLUGBAY_FIELD(PlugbayModel, model), \
    PLUGBAY_FIELD(PlugbayModel, weights), \
    PLUGBAY_FIELD(PlugbayModel, inputs), \
    PLUGBAY_FIELD(PlugbayModel, weight_count), \
    PLUGBAY_FIELD(PlugbayModel, input_count), \
    PLUGBAY_FIELD(PlugbayModel, flags), \
    PLUGBAY_FIELD(PlugbayModel, precision), \
    PLUGBAY_FIELD(PlugbayRemote, struct_size), \
    PLUGBAY_FIELD(PlugbayRemote, status), \
    PLUGBAY_FIELD(PlugbayRemote, synchronize), \
    PLUGBAY_FIELD(PlugbayRemote, read), \
    PLUGBAY_FIELD(PlugbayRemote, plan), \
    PLUGBAY_FIELD(PlugbayRemote, report), \
    PLUGBAY_FIELD(PlugbayRemote, run), \
    PLUGBAY_FIELD(PlugbayRemote, destroy), \
    PLUGBAY_FIELD(PlugbayLocation, struct_size), \
    PLUGBAY_FIELD(PlugbayLocation, authority), \
    PLUGBAY_FIELD(PlugbayLocation, path), \
    PLUGBAY_FIELD(PlugbayProperty, key), \
    PLUGBAY_FIELD(PlugbayProperty, value), \
    PLUGBAY_FIELD(PlugbayProperty, flags), \
    PLUGBAY_FIELD(PlugbayEntry, struct_size), \
    PLUGBAY_FIELD(PlugbayEntry, kind), \
    PLUGBAY_FIELD(PlugbayEntry, flags), \
    PLUGBAY_FIELD(PlugbayEntry, name), \
    PLUGBAY_FIELD(PlugbayEntry, size), \
    PLUGBAY_FIELD(PlugbayEntry, modified), \
    PLUGBAY_FIELD(PlugbayEntry, version), \
    PLUGBAY_FIELD(PlugbayEntry, identity), \
    PLUGBAY_FIELD(PlugbayEntry, revision), \
    PLUGBAY_FIELD(PlugbayEntry, properties), \
    PLUGBAY_FIELD(PlugbayEntry, property_count), \
    PLUGBAY_FIELD(PlugbayEntrySink, struct_size), \
    PLUGBAY_FIELD(PlugbayEntrySink, add), \
    PLUGBAY_FIELD(PlugbayEntrySink, more), \
    PLUGBAY_FIELD(PlugbayListRequest, struct_size), \
    PLUGBAY_FIELD(PlugbayListRequest, flags), \
    PLUGBAY_FIELD(PlugbayListRequest, prefix), \
    PLUGBAY_FIELD(PlugbayListRequest, page_token), \
    PLUGBAY_FIELD(PlugbayListRequest, identity), \
    PLUGBAY_FIELD(PlugbayWriteRequest, struct_size), \
    PLUGBAY_FIELD(PlugbayWriteRequest, size_hint), \
    PLUGBAY_FIELD(PlugbayWriteRequest, mode), \
    PLUGBAY_FIELD(PlugbayWriteRequest, flags), \
    PLUGBAY_FIELD(PlugbayWriteRequest, properties), \
    PLUGBAY_FIELD(PlugbayWriteRequest, property_count), \
    PLUGBAY_FIELD(PlugbayFilesystem, struct_size), \
    PLUGBAY_FIELD(PlugbayFilesystem, scheme), \
    PLUGBAY_FIELD(PlugbayFilesystem, capabilities), \
    PLUGBAY_FIELD(PlugbayFilesystem, state), \
    PLUGBAY_FIELD(PlugbayFilesystem, open), \
    PLUGBAY_FIELD(PlugbayFilesystem, close), \
    PLUGBAY_FIELD(PlugbayFilesystem, stat), \
    PLUGBAY_FIELD(PlugbayFilesystem, open_reader), \
    PLUGBAY_FIELD(PlugbayFilesystem, read), \
    PLUGBAY_FIELD(PlugbayFilesystem, close_reader), \
    PLUGBAY_FIELD(PlugbayFilesystem, read_ranges), \
    PLUGBAY_FIELD(PlugbayFilesystem, map), \
    PLUGBAY_FIELD(PlugbayFilesystem, unmap), \
    PLUGBAY_FIELD(PlugbayFilesystem, list), \
    PLUGBAY_FIELD(PlugbayFilesystem, open_writer), \
    PLUGBAY_FIELD(PlugbayFilesystem, write), \
    PLUGBAY_FIELD(PlugbayFilesystem, flush), \
    PLUGBAY_FIELD(PlugbayFilesystem, commit), \
    PLUGBAY_FIELD(PlugbayFilesystem, close_writer), \
    PLUGBAY_FIELD(PlugbayFilesystem, remove), \
    PLUGBAY_FIELD(PlugbayFilesystem, remove_many), \
    PLUGBAY_FIELD(PlugbayFilesystem, make_directory), \
    PLUGBAY_FIELD(PlugbayFilesystem, rename), \
    PLUGBAY_FIELD(PlugbayFilesystem, copy), \
    PLUGBAY_FIELD(PlugbayFilesystem, remove_version), \
    PLUGBAY_FIELD(PlugbayFilesystem, commit_version), \
    PLUGBAY_FIELD(PlugbayFilesystem, copy_version), \
    PLUGBAY_FIELD(PlugbayFilesystem, read_metadata), \
    PLUGBAY_FIELD(PlugbayFilesystem, make_directory_with), \
    PLUGBAY_FIELD(PlugbayFilesystem, finish_directory), \
    PLUGBAY_FIELD(PlugbayFilesystem, remove_tree), \
}

#ifdef __cplusplus
}
#endif

#endif
