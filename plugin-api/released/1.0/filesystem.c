// A Plugbay filesystem. It keeps its files in a local folder: call your store where this calls the
// system. Every function may block, and several threads may call it at once.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "plugbay.h"

// A slot has to take arguments that it may not need.
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define NAME "folder"

// One instance of the scheme.
typedef struct {
    const PlugbayHost *host;
    char files[PATH_MAX];
    char uploads[PATH_MAX]; // Where files are written until they are committed.
} Store;

typedef struct {
    const Store *store;
    int file;
} Reader;

// A file that nobody sees until its commit, and then whole.
typedef struct {
    const Store *store;
    int file;
    uint32_t mode;
    char upload[PATH_MAX + 8]; // Its name meanwhile, until a rename takes that away.
    char target[PATH_MAX];
} Writer;

// Makes an error from an errno value. Codes mean the same on every scheme. The host adds the URI.
static PlugbayError *failure(const PlugbayHost *host, int number) {
    uint32_t code = PLUGBAY_CODE_UNKNOWN;
    switch (number) {
    case ENOENT: code = PLUGBAY_CODE_NOT_FOUND; break;
    case EEXIST: code = PLUGBAY_CODE_ALREADY_EXISTS; break;
    case EACCES: case EPERM: case EROFS: code = PLUGBAY_CODE_PERMISSION_DENIED; break;
    case EISDIR: case ENOTDIR: case ENOTEMPTY: code = PLUGBAY_CODE_FAILED_PRECONDITION; break;
    case EINVAL: case ENAMETOOLONG: code = PLUGBAY_CODE_INVALID_ARGUMENT; break;
    case ENOSPC: case EDQUOT: case ENOMEM: code = PLUGBAY_CODE_RESOURCE_EXHAUSTED; break;
    }
    return host->error(code, plugbay_str(strerror(number)));
}

// Gives null for the result of a system call that succeeded, and otherwise its error.
static PlugbayError *check(const Store *store, long result) {
    return result < 0 ? failure(store->host, errno) : NULL;
}

// Finds where a URI leads. It comes as it was typed, so it must be kept inside the store here. An
// authority is the first folder.
static PlugbayError *resolve(const Store *store, const PlugbayLocation *at, char path[PATH_MAX]) {
    size_t root = strlen(store->files);
    if (root + at->authority.length + at->path.length + 3 > PATH_MAX) {
        return failure(store->host, ENAMETOOLONG);
    }
    char *end = stpcpy(stpcpy(path, store->files), "/");
    if (at->authority.length) end = mempcpy(end, at->authority.data, at->authority.length);
    if (at->path.length) end = mempcpy(end, at->path.data, at->path.length);
    strcpy(end, "/");
    int escapes = path + strlen(path) != end + 1 || strstr(path + root, "/../");
    *end = '\0';
    PlugbayStr message = PLUGBAY_STR("a path here cannot hold `..` or a NUL byte");
    return escapes ? store->host->error(PLUGBAY_CODE_INVALID_ARGUMENT, message) : NULL;
}

// As `resolve`, for what is to be removed or moved.
static PlugbayError *resolve_below_root(const Store *store, const PlugbayLocation *at,
                                        char path[PATH_MAX]) {
    PlugbayError *error = resolve(store, at, path);
    if (error) return error;
    const char *inside = path + strlen(store->files);
    if (inside[strspn(inside, "/")] != '\0') return NULL;
    PlugbayStr message = PLUGBAY_STR("the root cannot be removed or moved");
    return store->host->error(PLUGBAY_CODE_FAILED_PRECONDITION, message);
}

static void describe(const PlugbayEntrySink *sink, const char *name, const struct stat *status) {
    // With this the host never copies a file onto itself, however the two URIs are spelled.
    const uint64_t identity[] = {status->st_dev, status->st_ino};
    const PlugbayEntry entry = {
        .struct_size = sizeof entry,
        .kind = S_ISDIR(status->st_mode) ? PLUGBAY_KIND_DIRECTORY : PLUGBAY_KIND_FILE,
        .name = plugbay_str(name),
        .size = S_ISDIR(status->st_mode) ? 0 : status->st_size,
        .modified = status->st_mtim.tv_sec * INT64_C(1000000000) + status->st_mtim.tv_nsec,
        .identity = {(const char *)identity, sizeof identity},
    };
    sink->add(sink, &entry);
}

// ---- The instance

// Makes ROOT/NAME and any missing folder above it, and gives its absolute path.
static int make_folder(const char *root, const char *name, char absolute[PATH_MAX]) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s/", root, name) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return -1;
    }
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) < 0 && errno != EEXIST) return -1;
        *slash = '/';
    }
    return realpath(path, absolute) ? 0 : -1;
}

static PlugbayError *open_store(void *state, const PlugbayHost *host, uint64_t *capabilities,
                                void **instance) {
    char root[PATH_MAX];
    const char *data = getenv("XDG_DATA_HOME"), *home = getenv("HOME");
    PlugbayStr option;
    if (host->option(host, plugbay_str("root"), &option) && option.length) {
        snprintf(root, sizeof root, "%.*s", (int)option.length, option.data);
    } else if (data && data[0] == '/') {
        snprintf(root, sizeof root, "%s/plugbay/stores/" NAME, data);
    } else if (home && home[0]) {
        snprintf(root, sizeof root, "%s/.local/share/plugbay/stores/" NAME, home);
    } else {
        PlugbayStr message = PLUGBAY_STR("HOME is not set; set the option root");
        return host->error(PLUGBAY_CODE_INVALID_ARGUMENT, message);
    }
    Store *store = malloc(sizeof *store);
    if (!store) return failure(host, ENOMEM);
    store->host = host; // It lasts until the instance is closed.
    PlugbayError *error = check(store, make_folder(root, "files", store->files));
    if (!error) error = check(store, make_folder(root, "uploads", store->uploads));
    if (error) {
        free(store);
        return error;
    }
    *instance = store;
    return NULL;
}

// ---- Entries

static PlugbayError *stat_entry(void *store, const PlugbayContext *context,
                                const PlugbayLocation *at, const PlugbayEntrySink *sink) {
    char path[PATH_MAX];
    struct stat status;
    PlugbayError *error = resolve(store, at, path);
    if (!error) error = check(store, stat(path, &status));
    if (!error) describe(sink, "", &status);
    return error;
}

// Gives everything in one page. A store that pages its listings calls `sink->more`.
static PlugbayError *list(void *store, const PlugbayContext *context, const PlugbayLocation *at,
                          const PlugbayListRequest *request, const PlugbayEntrySink *sink) {
    char path[PATH_MAX];
    PlugbayError *error = resolve(store, at, path);
    if (error) return error;
    DIR *folder = opendir(path);
    if (!folder) return check(store, -1);
    while (!error) {
        errno = 0;
        struct dirent *child = readdir(folder);
        struct stat status;
        if (!child) {
            error = check(store, errno ? -1 : 0);
            break;
        }
        if (!strcmp(child->d_name, ".") || !strcmp(child->d_name, "..")) continue;
        if (fstatat(dirfd(folder), child->d_name, &status, 0) == 0) {
            describe(sink, child->d_name, &status);
        } else if (errno != ENOENT) { // Someone may just have removed it.
            error = check(store, -1);
        }
    }
    closedir(folder);
    return error;
}

static PlugbayError *remove_entry(void *store, const PlugbayContext *context,
                                  const PlugbayLocation *at) {
    char path[PATH_MAX];
    PlugbayError *error = resolve_below_root(store, at, path);
    return error ? error : check(store, remove(path));
}

static PlugbayError *make_directory(void *store, const PlugbayContext *context,
                                    const PlugbayLocation *at) {
    char path[PATH_MAX];
    PlugbayError *error = resolve(store, at, path);
    return error ? error : check(store, mkdir(path, 0777));
}

static PlugbayError *rename_entry(void *store, const PlugbayContext *context,
                                  const PlugbayLocation *source, const PlugbayLocation *target) {
    char from[PATH_MAX], to[PATH_MAX];
    PlugbayError *error = resolve_below_root(store, source, from);
    if (!error) error = resolve_below_root(store, target, to);
    return error ? error : check(store, rename(from, to));
}

// ---- Reading

static void close_reader(void *handle) {
    Reader *reader = handle;
    if (reader->file >= 0) close(reader->file);
    free(reader);
}

static PlugbayError *open_reader(void *instance, const PlugbayContext *context,
                                 const PlugbayLocation *at, const PlugbayEntrySink *sink,
                                 void **handle) {
    const Store *store = instance;
    Reader *reader = malloc(sizeof *reader);
    if (!reader) return failure(store->host, ENOMEM);
    *reader = (Reader){.store = store, .file = -1};
    char path[PATH_MAX];
    struct stat status;
    PlugbayError *error = resolve(store, at, path);
    if (!error) error = check(store, reader->file = open(path, O_RDONLY | O_CLOEXEC));
    if (!error) error = check(store, fstat(reader->file, &status));
    if (!error && S_ISDIR(status.st_mode)) error = failure(store->host, EISDIR);
    if (error) {
        close_reader(reader);
        return error;
    }
    describe(sink, "", &status);
    *handle = reader;
    return NULL;
}

// A short count is fine: the host asks again. 0 means the end of the file.
static PlugbayError *read_at(void *handle, const PlugbayContext *context, uint64_t offset,
                             void *buffer, uint64_t length, uint64_t *count) {
    const Reader *reader = handle;
    // The system's offsets are signed, and no file reaches past the largest.
    ssize_t result = offset > INT64_MAX - length ? 0 : pread(reader->file, buffer, length, offset);
    *count = result;
    return check(reader->store, result);
}

// ---- Writing

// Opens the folder that holds `path`.
static int open_parent(const char *path) {
    char copy[PATH_MAX];
    return open(dirname(strcpy(copy, path)), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

// Refuses, before anything is written, a target that the commit would fail on.
static PlugbayError *check_target(const Store *store, const char *target, uint32_t mode) {
    struct stat old;
    if (stat(target, &old) == 0) {
        if (mode == PLUGBAY_WRITE_CREATE_NEW) return failure(store->host, EEXIST);
        return S_ISDIR(old.st_mode) ? failure(store->host, EISDIR) : NULL;
    }
    int parent = errno == ENOENT ? open_parent(target) : -1;
    return check(store, parent < 0 ? -1 : close(parent));
}

static PlugbayError *open_writer(void *instance, const PlugbayContext *context,
                                 const PlugbayLocation *at, const PlugbayWriteRequest *request,
                                 void **handle) {
    const Store *store = instance;
    Writer *writer = malloc(sizeof *writer);
    if (!writer) return failure(store->host, ENOMEM);
    *writer = (Writer){.store = store, .mode = request->mode};
    snprintf(writer->upload, sizeof writer->upload, "%s/XXXXXX", store->uploads);
    PlugbayError *error = resolve(store, at, writer->target);
    if (!error) error = check_target(store, writer->target, writer->mode);
    if (!error) error = check(store, writer->file = mkostemp(writer->upload, O_CLOEXEC));
    if (error) {
        free(writer);
        return error;
    }
    *handle = writer;
    return NULL;
}

static PlugbayError *write_some(void *handle, const PlugbayContext *context, const void *data,
                                uint64_t length, uint64_t *count) {
    const Writer *writer = handle;
    ssize_t result = write(writer->file, data, length);
    *count = result;
    return check(writer->store, result);
}

static PlugbayError *commit(void *handle, const PlugbayContext *context) {
    Writer *writer = handle;
    const Store *store = writer->store;
    PlugbayError *error = check(store, fsync(writer->file));
    if (error) return error;
    if (writer->mode == PLUGBAY_WRITE_CREATE_NEW) {
        // Unlike a rename, a link fails if the name is taken.
        error = check(store, link(writer->upload, writer->target));
    } else {
        error = check(store, rename(writer->upload, writer->target));
        if (!error) writer->upload[0] = '\0';
    }
    if (error) return error;
    // The new name is durable once its folder is.
    int parent = open_parent(writer->target);
    error = check(store, parent < 0 ? -1 : fsync(parent));
    if (parent >= 0) close(parent);
    return error;
}

// With no commit before it this is an abort, which must leave no trace.
static void close_writer(void *handle) {
    Writer *writer = handle;
    close(writer->file);
    if (writer->upload[0]) unlink(writer->upload);
    free(writer);
}

// ---- Registration

// Runs whenever Plugbay starts, so it only describes things. The host copies these tables.
PlugbayError *plugbay_plugin_init(const PlugbayHost *host) {
    static const PlugbayField fields[] = PLUGBAY_FIELDS;
    const PlugbayPlugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = PLUGBAY_ABI_MAJOR,
        .abi_minor = PLUGBAY_ABI_MINOR,
        .name = PLUGBAY_STR(NAME),
        .version = PLUGBAY_STR("0.1.0"),
        .description = PLUGBAY_STR("A new filesystem"),
        .fields = fields,
        .field_count = sizeof fields / sizeof *fields,
    };
    const PlugbayFilesystem filesystem = {
        .struct_size = sizeof filesystem,
        .scheme = PLUGBAY_STR(NAME),
        // The host uses only what is declared here, and `plugbay check` tests all of it.
        .capabilities = PLUGBAY_FS_LIST | PLUGBAY_FS_IDENTITIES | PLUGBAY_FS_REPLACE |
                        PLUGBAY_FS_CREATE_NEW | PLUGBAY_FS_REMOVE | PLUGBAY_FS_MAKE_DIRECTORY |
                        PLUGBAY_FS_RENAME,
        .open = open_store,
        .close = free,
        .stat = stat_entry,
        .list = list,
        .remove = remove_entry,
        .make_directory = make_directory,
        .rename = rename_entry,
        .open_reader = open_reader,
        .read = read_at,
        .close_reader = close_reader,
        .open_writer = open_writer,
        .write = write_some,
        .commit = commit,
        .close_writer = close_writer,
    };
    const PlugbayStr about_root = PLUGBAY_STR("The folder that holds the store");
    PlugbayError *error = host->declare(host, &plugin);
    if (!error) error = host->register_option(host, plugbay_str("root"), about_root, 0);
    if (!error) error = host->register_filesystem(host, &filesystem);
    return error;
}
