// libplugbay: Plugbay's runtime, for programs in C99 or C++. Link with -lplugbay.
//
// These rules hold wherever a function does not say otherwise.
//
// Errors. A function that can fail returns a `PlugbayError *`: null on success, or else an error
// that the caller frees with `plugbay_error_free`. Its `code` is a PLUGBAY_CODE_ value, and its
// `message.data` ends in a zero byte. A null argument or an unknown flag is INVALID_ARGUMENT, and a
// bug in the library is INTERNAL. A function that cannot fail gives 0 or null for a null handle or
// an index out of range.
//
// Ownership. Arguments are borrowed for the call. A handle that comes back through a `T **` is the
// caller's, to free with `T_free`; on failure that pointer is set to null. A `_free` takes null too.
// Handles may be freed in any order, since each keeps alive what it needs. A `const` pointer that a
// function returns belongs to the handle that it came from, and lasts as long as that.
//
// Threads. Any thread may use or free any handle. Calls that take a handle as `const` may run at
// once on several threads. A call that takes it without `const` must be its only user. Any call
// that can fail may block. Exit handlers and the destructors of statics may call the library too.
//
// Strings end in a zero byte. Paths and URIs are any bytes, and all else is UTF-8. A list of strings
// ends in a null pointer, and may itself be null for an empty list. A `PlugbayStr`, as in a
// `PlugbayEntry`, has a length and no zero byte: `plugbay_list_name` gives an entry's name with one.
//
// Growth. libplugbay.so.1 only ever gains functions, flags, and fields at the end of its structs.
// Only the library makes those structs. `struct_size` says how much of one it has filled in.

#ifndef PLUGBAY_EMBED_H
#define PLUGBAY_EMBED_H

#include "plugbay.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct plugbay_attributes plugbay_attributes;
typedef struct plugbay_bytes plugbay_bytes;
typedef struct plugbay_cancellation plugbay_cancellation;
typedef struct plugbay_config plugbay_config;
typedef struct plugbay_device plugbay_device;
typedef struct plugbay_files plugbay_files;
typedef struct plugbay_list plugbay_list;
typedef struct plugbay_model plugbay_model;
typedef struct plugbay_plan plugbay_plan;
typedef struct plugbay_reader plugbay_reader;
typedef struct plugbay_runtime plugbay_runtime;
typedef struct plugbay_tensor plugbay_tensor;
typedef struct plugbay_tensors plugbay_tensors;
typedef struct plugbay_writer plugbay_writer;

// dlpack.h defines these. It may be included before this header, after it, or not at all.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

// =================================================================================================
// The library.
// =================================================================================================

// The library's version, such as "1.2.0". It lasts for ever.
const char *plugbay_version(void);

void plugbay_error_free(PlugbayError *error);

// Receives one message, with its PLUGBAY_LOG_ level. It is called on any thread, on several at once,
// and must not call this library. `message` lasts until it returns.
typedef void (*plugbay_logger)(void *user, uint32_t level, const char *message);

// Sends what all runtimes and their plugins log, from PLUGBAY_LOG_ERROR up to `level`, to `logger`.
// It works once in a process, and `user` must last as long as that. Without it, nothing is logged.
PlugbayError *plugbay_set_logger(uint32_t level, plugbay_logger logger, void *user);

// A flag that makes the calls under it fail with CANCELLED.
PlugbayError *plugbay_cancellation_new(plugbay_cancellation **cancellation);
// Sets the flag, for good. It may be called from a signal handler.
void plugbay_cancellation_cancel(const plugbay_cancellation *cancellation);
void plugbay_cancellation_free(plugbay_cancellation *cancellation);

// =================================================================================================
// Lists: of plugins, devices, directory entries, URIs, or a model's inputs, outputs or metadata.
// =================================================================================================

// A plugin that a runtime found or was given.
typedef struct plugbay_plugin_info {
    uint64_t struct_size;
    // Empty if it was refused or is a duplicate.
    const char *name;
    const char *version;
    const char *description;
    // Null if it is linked in.
    const char *path;
    // Where it came from, in the words of `plugbay plugins`.
    const char *source;
    // "loaded", "shadowed", "duplicate" or "refused". Later versions may add words, here and above.
    const char *status;
    // Why it is not loaded or, if it is, which of its offers are not used.
    const char *const *notes;
    const char *const *device_kinds;
    const char *const *schemes;
    // Its custom ops, as DOMAIN.NAME.
    const char *const *ops;
    // The keys of its options.
    const char *const *options;
} plugbay_plugin_info;

// A device, or a kind of device that has none.
typedef struct plugbay_device_info {
    uint64_t struct_size;
    // Such as "cuda:0", or "cuda" for a kind that has none.
    const char *name;
    const char *plugin;
    const char *description;
    // Why the kind has no device, or null.
    const char *error;
    // In bytes, or 0 if unknown.
    uint64_t total_memory;
} plugbay_device_info;

// What a model declares of an input or an output.
typedef struct plugbay_value_info {
    uint64_t struct_size;
    const char *name;
    // All zeros if it is not declared.
    PlugbayDType dtype;
    // -1 if it is not declared.
    int32_t rank;
    // The size of each dimension, or -1 for any size.
    const int64_t *shape;
    // The model's name for each dimension, or the empty string.
    const char *const *dimension_names;
} plugbay_value_info;

// One key of a model's metadata.
typedef struct plugbay_metadata_info {
    uint64_t struct_size;
    const char *key;
    const char *value;
    // The length of `value`, which may hold zero bytes before the one that ends it.
    size_t value_size;
} plugbay_metadata_info;

size_t plugbay_list_count(const plugbay_list *list);
// The name of an item of any kind, or the URI that it is.
const char *plugbay_list_name(const plugbay_list *list, size_t index);
// Each of these five gives null for an item of another kind.
const plugbay_plugin_info *plugbay_list_plugin(const plugbay_list *list, size_t index);
const plugbay_device_info *plugbay_list_device(const plugbay_list *list, size_t index);
const plugbay_value_info *plugbay_list_value(const plugbay_list *list, size_t index);
const plugbay_metadata_info *plugbay_list_metadata(const plugbay_list *list, size_t index);
const PlugbayEntry *plugbay_list_entry(const plugbay_list *list, size_t index);
void plugbay_list_free(plugbay_list *list);

// =================================================================================================
// Runtimes and plugins. A plugin is native code, with all the rights of the process.
// =================================================================================================

// How to start a runtime. A new one has the defaults.
PlugbayError *plugbay_config_new(plugbay_config **config);
// Names a plugin, which goes ahead of any that is discovered. The runtime fails if it cannot load.
PlugbayError *plugbay_config_add_plugin(plugbay_config *config, const char *path);
// The same, in a child process, which runs the `plugbay` that lies beside this library. If the plugin
// crashes or hangs, the calls in flight are UNAVAILABLE, and its devices can be opened again.
PlugbayError *plugbay_config_add_isolated_plugin(plugbay_config *config, const char *path);
// Sets a plugin's option. The runtime fails if no loaded plugin takes it.
PlugbayError *plugbay_config_set_option(plugbay_config *config, const char *plugin, const char *key,
                                        const char *value);
// How many threads an op may use, the caller's included. 0, the default, is one for each core.
PlugbayError *plugbay_config_set_threads(plugbay_config *config, size_t threads);
// Whether to look for plugins in PLUGBAY_PLUGIN_PATH, in the user's plugin folder and beside this
// library. On by default. The plugins `cpu` and `posix` are there either way.
PlugbayError *plugbay_config_set_discover(plugbay_config *config, int discover);
void plugbay_config_free(plugbay_config *config);

// Loads the plugins. `config` may be null, for the defaults. Two runtimes share nothing.
PlugbayError *plugbay_runtime_new(const plugbay_config *config, plugbay_runtime **runtime);
// Adds a plugin. `options` is a list of strings: a key, its value, and so on. On failure nothing
// changes. A plugin's library is never unloaded.
PlugbayError *plugbay_runtime_load_plugin(const plugbay_runtime *runtime, const char *path,
                                          const char *const *options);
// The same, in a child process.
PlugbayError *plugbay_runtime_load_isolated_plugin(const plugbay_runtime *runtime, const char *path,
                                                   const char *const *options);
// Adds a plugin that is part of this program, by its entry point.
PlugbayError *plugbay_runtime_link_plugin(const plugbay_runtime *runtime, PlugbayInit init);
// Lists every plugin that was found or named, in order of precedence.
PlugbayError *plugbay_runtime_plugins(const plugbay_runtime *runtime, plugbay_list **plugins);
// Lists the devices, and opens none.
PlugbayError *plugbay_runtime_devices(const plugbay_runtime *runtime, plugbay_list **devices);
void plugbay_runtime_free(plugbay_runtime *runtime);

// =================================================================================================
// Files, on any scheme. A URI is SCHEME://AUTHORITY/PATH, or a plain path.
//
// A missing entry is NOT_FOUND. The wrong kind of entry, or a directory that is not empty, is
// FAILED_PRECONDITION. What a scheme cannot do is UNIMPLEMENTED.
// =================================================================================================

// The call takes in all that is below a directory, or makes the missing parents of one.
#define PLUGBAY_FILES_RECURSIVE 1

// A runtime's filesystems.
PlugbayError *plugbay_files_new(const plugbay_runtime *runtime, plugbay_files **files);
// The same, with a new instance of `scheme`: a second endpoint, say. `options` is a list of strings
// (a key, its value, and so on) that go over its plugin's options.
PlugbayError *plugbay_files_with_options(const plugbay_files *files, const char *scheme,
                                         const char *const *options, plugbay_files **derived);
// The same, but its calls, readers, writers and models' downloads heed `cancellation`.
PlugbayError *plugbay_files_with_cancellation(const plugbay_files *files,
                                              const plugbay_cancellation *cancellation,
                                              plugbay_files **derived);
// Describes an entry or, for a link, what it leads to. Free it with `plugbay_entry_free`.
PlugbayError *plugbay_files_stat(const plugbay_files *files, const char *uri, PlugbayEntry **entry);
// Lists a directory's entries in name order. Takes PLUGBAY_FILES_RECURSIVE.
PlugbayError *plugbay_files_list(const plugbay_files *files, const char *uri, uint32_t flags,
                                 plugbay_list **entries);
// Lists the URIs that match a pattern of `*`, `?`, `[a-z]`, `{a,b}` and `**`, in order.
PlugbayError *plugbay_files_glob(const plugbay_files *files, const char *pattern,
                                 plugbay_list **uris);
// Reads a whole file.
PlugbayError *plugbay_files_read(const plugbay_files *files, const char *uri,
                                 plugbay_bytes **content);
// Makes these bytes the whole of a file, atomically if the scheme can. `data` may be null if `size`
// is 0, as may every array of no elements below.
PlugbayError *plugbay_files_write(const plugbay_files *files, const char *uri, const void *data,
                                  size_t size);
// Makes a directory. With PLUGBAY_FILES_RECURSIVE, one that exists is no error.
PlugbayError *plugbay_files_make_directory(const plugbay_files *files, const char *uri,
                                           uint32_t flags);
// Removes a file, a link or an empty directory. Takes PLUGBAY_FILES_RECURSIVE.
PlugbayError *plugbay_files_remove(const plugbay_files *files, const char *uri, uint32_t flags);
// Copies a file to `target`, which is its new name, on any scheme. Takes PLUGBAY_FILES_RECURSIVE.
PlugbayError *plugbay_files_copy(const plugbay_files *files, const char *source, const char *target,
                                 uint32_t flags);
// Moves a file or a directory to `target`, which is its new name, on any scheme.
PlugbayError *plugbay_files_rename(const plugbay_files *files, const char *source,
                                   const char *target);
void plugbay_files_free(plugbay_files *files);

// Frees what `plugbay_files_stat` or `plugbay_reader_stat` gave.
void plugbay_entry_free(PlugbayEntry *entry);

const void *plugbay_bytes_data(const plugbay_bytes *bytes);
size_t plugbay_bytes_size(const plugbay_bytes *bytes);
void plugbay_bytes_free(plugbay_bytes *bytes);

PlugbayError *plugbay_reader_open(const plugbay_files *files, const char *uri,
                                  plugbay_reader **reader);
// Describes the file as it was opened. Free it with `plugbay_entry_free`.
PlugbayError *plugbay_reader_stat(const plugbay_reader *reader, PlugbayEntry **entry);
// Reads up to `size` bytes from `offset`. `*count` is short only at the end of the file.
// The rest of the buffer may be overwritten, and all of it on failure.
PlugbayError *plugbay_reader_read(const plugbay_reader *reader, uint64_t offset, void *buffer,
                                  size_t size, size_t *count);
void plugbay_reader_free(plugbay_reader *reader);

// Starts writing a file. `mode` is a PLUGBAY_WRITE_ value.
PlugbayError *plugbay_writer_open(const plugbay_files *files, const char *uri, uint32_t mode,
                                  plugbay_writer **writer);
// Writes all the bytes. If the filesystem fails, the writer is aborted, and repeats that error.
PlugbayError *plugbay_writer_write(plugbay_writer *writer, const void *data, size_t size);
// In the modes TRUNCATE and APPEND, makes what was written visible.
PlugbayError *plugbay_writer_flush(plugbay_writer *writer);
// Finishes the file. The writer must still be freed, and any other use is FAILED_PRECONDITION.
PlugbayError *plugbay_writer_commit(plugbay_writer *writer);
// Without a commit, this aborts: REPLACE and CREATE_NEW leave no trace, and the other modes may lose
// what came after the last flush.
void plugbay_writer_free(plugbay_writer *writer);

// =================================================================================================
// Devices. A handle is a device and one of its streams.
//
// On a device with streams, ops and plans return once their work is queued. Bad data, such as an
// index out of range, is then the error of whatever reads or exports a result that depends on it.
// =================================================================================================

// Opens a device such as "cuda:1". A bare kind means its first device.
PlugbayError *plugbay_device_open(const plugbay_runtime *runtime, const char *name,
                                  plugbay_device **device);
// The same device with a stream of its own, if it has streams. Tensors pass freely between streams.
PlugbayError *plugbay_device_new_stream(const plugbay_device *device, plugbay_device **stream);
const char *plugbay_device_name(const plugbay_device *device);
// Waits for the work queued on this stream.
PlugbayError *plugbay_device_synchronize(const plugbay_device *device);
// How many calls of `plugbay_device_call` on this stream have run on the CPU, wholly or in part.
uint64_t plugbay_device_fallbacks(const plugbay_device *device);
void plugbay_device_free(plugbay_device *device);

// =================================================================================================
// Tensors. A tensor never changes.
// =================================================================================================

// Copies row-major elements, which take exactly `size` bytes, to a device.
PlugbayError *plugbay_tensor_new(const plugbay_device *device, PlugbayDType dtype, size_t rank,
                                 const int64_t *shape, const void *data, size_t size,
                                 plugbay_tensor **tensor);
// Another handle for the same tensor. No element is copied.
PlugbayError *plugbay_tensor_clone(const plugbay_tensor *tensor, plugbay_tensor **clone);
// The same values on a device, copied unless they are there already.
PlugbayError *plugbay_tensor_to(const plugbay_tensor *tensor, const plugbay_device *device,
                                plugbay_tensor **moved);
// A new handle for the device that it is on.
PlugbayError *plugbay_tensor_device(const plugbay_tensor *tensor, plugbay_device **device);
PlugbayDType plugbay_tensor_dtype(const plugbay_tensor *tensor);
size_t plugbay_tensor_rank(const plugbay_tensor *tensor);
// The size of each dimension.
const int64_t *plugbay_tensor_shape(const plugbay_tensor *tensor);
// The bytes that its elements take in row-major order.
size_t plugbay_tensor_size(const plugbay_tensor *tensor);
// Waits for the elements, and copies them out in row-major order. `size` is exactly the tensor's.
PlugbayError *plugbay_tensor_read(const plugbay_tensor *tensor, void *buffer, size_t size);
void plugbay_tensor_free(plugbay_tensor *tensor);

// Tensors by name, in the order that they were set: a model's inputs or outputs, or a file's content.
PlugbayError *plugbay_tensors_new(plugbay_tensors **tensors);
// Adds a tensor, or replaces the one of that name. The caller keeps its own handle. Pointers to a
// tensor that is replaced become invalid; all others stay valid.
PlugbayError *plugbay_tensors_set(plugbay_tensors *tensors, const char *name,
                                  const plugbay_tensor *tensor);
size_t plugbay_tensors_count(const plugbay_tensors *tensors);
const char *plugbay_tensors_name(const plugbay_tensors *tensors, size_t index);
const plugbay_tensor *plugbay_tensors_at(const plugbay_tensors *tensors, size_t index);
// The tensor of this name, or null.
const plugbay_tensor *plugbay_tensors_find(const plugbay_tensors *tensors, const char *name);
// Reads a .npz, .safetensors, .npy or ONNX .pb file, or the shards of a .safetensors index, onto a
// device. The one tensor of a .npy has an empty name. The tensors are copies, which nothing done to
// the file afterwards changes.
PlugbayError *plugbay_tensors_load(const plugbay_files *files, const char *uri,
                                   const plugbay_device *device, plugbay_tensors **tensors);
// Writes a .npz, .safetensors or .npy file, or else a folder with a .npy for each tensor.
PlugbayError *plugbay_tensors_save(const plugbay_files *files, const char *uri,
                                   const plugbay_tensors *tensors);
void plugbay_tensors_free(plugbay_tensors *tensors);

// =================================================================================================
// DLPack: sharing tensors with other libraries, on the CPU and on CUDA.
//
// Elements are copied only if they cannot be shared: if they are misaligned, must change device, or
// are exported where a write would do harm.
// All the memory from a tensor's lowest element to its highest must be readable, gaps included.
// =================================================================================================

// If the elements cannot be shared, fail with FAILED_PRECONDITION.
#define PLUGBAY_DLPACK_NEVER_COPY 1
// Share nothing with the original.
#define PLUGBAY_DLPACK_ALWAYS_COPY 2
// In an export: the result must be in the host's memory.
#define PLUGBAY_DLPACK_TO_CPU 4

// Gives a device's `DLDevice`, and its `CUstream` or, off CUDA, 0. FAILED_PRECONDITION if the device
// cannot share its memory.
PlugbayError *plugbay_device_dlpack(const plugbay_device *device, int32_t *device_type,
                                    int32_t *device_id, int64_t *stream);

// Lends a tensor, with its strides, until the caller calls the result's deleter, on any thread. Do
// not write to it unless it is a copy.
//
// Some consumers ignore the read-only flag. So a copy is lent if anything else has the memory, such
// as a model, a plan, a view or another handle for the tensor; and always in the legacy struct, which
// has no flags. Memory that was imported as writable needs no copy.
//
// Host memory is waited for, and `stream` is 0. For CUDA memory, `stream` is made to wait: 0 or 1 for
// the legacy default stream, 2 for this thread's, a live `CUstream`, or -1 for none. The deleter may
// be called while that stream is still reading.
PlugbayError *plugbay_tensor_to_dlpack(const plugbay_tensor *tensor, uint32_t flags, int64_t stream,
                                       struct DLManagedTensorVersioned **managed);
PlugbayError *plugbay_tensor_to_dlpack_legacy(const plugbay_tensor *tensor, uint32_t flags,
                                              int64_t stream, struct DLManagedTensor **managed);

// Makes a tensor on `device` of another library's memory, which is only ever read, and must not
// change while it is. CUDA memory goes only to its own GPU, and must be ready in the order of the
// stream that `plugbay_device_dlpack` gives. After a copy, that memory is not read again.
//
// This takes `managed` over, even on failure. Its deleter is called once, on any thread: when no
// tensor shares the memory and the work that reads it has finished. A device with streams finds that
// out in a later call: at the latest when `device` is synchronized, after any other reader's stream.
PlugbayError *plugbay_tensor_from_dlpack(const plugbay_device *device,
                                         struct DLManagedTensorVersioned *managed, uint32_t flags,
                                         plugbay_tensor **tensor);
PlugbayError *plugbay_tensor_from_dlpack_legacy(const plugbay_device *device,
                                                struct DLManagedTensor *managed, uint32_t flags,
                                                plugbay_tensor **tensor);

// =================================================================================================
// Ops.
// =================================================================================================

// An op's attributes. Each setter copies its value, and replaces any of that name.
PlugbayError *plugbay_attributes_new(plugbay_attributes **attributes);
PlugbayError *plugbay_attributes_set_int(plugbay_attributes *attributes, const char *name,
                                         int64_t value);
PlugbayError *plugbay_attributes_set_float(plugbay_attributes *attributes, const char *name,
                                           double value);
PlugbayError *plugbay_attributes_set_string(plugbay_attributes *attributes, const char *name,
                                            const char *value);
PlugbayError *plugbay_attributes_set_ints(plugbay_attributes *attributes, const char *name,
                                          const int64_t *values, size_t count);
PlugbayError *plugbay_attributes_set_floats(plugbay_attributes *attributes, const char *name,
                                            const double *values, size_t count);
// `values` is a list of strings.
PlugbayError *plugbay_attributes_set_strings(plugbay_attributes *attributes, const char *name,
                                             const char *const *values);
PlugbayError *plugbay_attributes_set_tensor(plugbay_attributes *attributes, const char *name,
                                            const plugbay_tensor *value);
void plugbay_attributes_free(plugbay_attributes *attributes);

// Runs an op as ONNX's newest opset defines it: "Add", or "com.example.Foo" in another domain.
// Inputs on other devices are copied here, and an optional one that is left out is null.
// `attributes` may be null. Each of `outputs` gets a tensor for the caller or, on failure, null.
PlugbayError *plugbay_device_call(const plugbay_device *device, const char *op,
                                  const plugbay_tensor *const *inputs, size_t input_count,
                                  const plugbay_attributes *attributes, plugbay_tensor **outputs,
                                  size_t output_count);

// =================================================================================================
// Models.
// =================================================================================================

// Running any node on the CPU in place of the device is an error.
#define PLUGBAY_PLAN_STRICT 1
// The model's float32 arithmetic runs in this type, where the device has kernels for it and that is
// safe. Inputs and outputs keep their types. If that changes nothing, a warning is logged. Since 1.1.
#define PLUGBAY_PLAN_FLOAT16 2
#define PLUGBAY_PLAN_BFLOAT16 4

// Reads an ONNX model, and opens any external weights beside it. It is a snapshot: nothing done
// to the files afterwards changes it.
PlugbayError *plugbay_model_load(const plugbay_files *files, const char *uri,
                                 plugbay_model **model);
// Reads a model from a copy of an ONNX file's content. It may not name external weights.
PlugbayError *plugbay_model_from_bytes(const void *data, size_t size, plugbay_model **model);
// Lists its `metadata_props`, in order of key.
PlugbayError *plugbay_model_metadata(const plugbay_model *model, plugbay_list **properties);
// Lists the inputs that every run must give.
PlugbayError *plugbay_model_inputs(const plugbay_model *model, plugbay_list **values);
// Lists the inputs that have a default.
PlugbayError *plugbay_model_optional_inputs(const plugbay_model *model, plugbay_list **values);
PlugbayError *plugbay_model_outputs(const plugbay_model *model, plugbay_list **values);
void plugbay_model_free(plugbay_model *model);

// Prepares a model for a device, once for inputs of every shape. Takes the PLUGBAY_PLAN_ flags.
// `optional_inputs` is a list of strings: those that runs will give. The rest keep their defaults.
PlugbayError *plugbay_plan_new(const plugbay_model *model, const plugbay_device *device,
                               uint32_t flags, const char *const *optional_inputs,
                               plugbay_plan **plan);
// Runs the model. Inputs on other devices are copied to the plan's, where the outputs are, in the
// model's order. `cancellation` may be null.
PlugbayError *plugbay_plan_run(const plugbay_plan *plan, const plugbay_tensors *inputs,
                               const plugbay_cancellation *cancellation, plugbay_tensors **outputs);
// How many of the model's nodes run on the CPU in place of the device, as far as is known yet.
size_t plugbay_plan_fallbacks(const plugbay_plan *plan);
void plugbay_plan_free(plugbay_plan *plan);

#ifdef __cplusplus
}
#endif

#endif
