// A stand-in for libtensorflow_framework.so.2, with the C functions that filesystem plugins call.
// It is in C because two of them are variadic.

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { VERBOSE = -1, WARNING = 1, FATAL = 3 };

// Set by the loader before any plugin is opened.
void (*plugbay_log)(int level, const char *message);
uint32_t (*plugbay_code_of_errno)(int number);

static void *present(void *block) {
    if (!block) abort();
    return block;
}

typedef struct {
    uint32_t code;
    char *message;
} Status;

Status *TF_NewStatus(void) { return present(calloc(1, sizeof(Status))); }

void TF_DeleteStatus(Status *status) {
    if (status) free(status->message);
    free(status);
}

void TF_SetStatus(Status *status, uint32_t code, const char *message) {
    // The new message may be the old one.
    char *copy = code && message ? strdup(message) : NULL;
    free(status->message);
    *status = (Status){code, copy};
}

void TF_SetStatusFromIOError(Status *status, int number, const char *context) {
    char message[4096];
    errno = number;
    snprintf(message, sizeof message, "%s: %m", context);
    TF_SetStatus(status, number ? plugbay_code_of_errno(number) : 0, message);
}

uint32_t TF_GetCode(const Status *status) { return status->code; }

const char *TF_Message(const Status *status) { return status->message ? status->message : ""; }

static void log_line(int level, const char *format, va_list arguments) {
    char message[4096];
    vsnprintf(message, sizeof message, format, arguments);
    if (level >= FATAL) {
        // A plugin does not expect this call to return.
        fprintf(stderr, "plugbay: a TensorFlow plugin gave up: %s\n", message);
        abort();
    }
    plugbay_log(level, message);
}

void TF_Log(int level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_line(level, format, arguments);
    va_end(arguments);
}

void TF_VLog(int verbosity __attribute__((unused)), const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_line(VERBOSE, format, arguments);
    va_end(arguments);
}

typedef struct {
    size_t stack_size, guard_size;
    int numa_node;
} ThreadOptions;

typedef struct {
    pthread_t id;
    void (*work)(void *);
    void *argument;
} Thread;

void TF_DefaultThreadOptions(ThreadOptions *options) { *options = (ThreadOptions){0, 0, -1}; }

static void *run_thread(void *started) {
    Thread *thread = started;
    thread->work(thread->argument);
    return NULL;
}

Thread *TF_StartThread(const ThreadOptions *options, const char *name, void (*work)(void *),
                       void *argument) {
    Thread *thread = present(malloc(sizeof *thread));
    *thread = (Thread){.work = work, .argument = argument};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (options->stack_size) pthread_attr_setstacksize(&attributes, options->stack_size);
    if (pthread_create(&thread->id, &attributes, run_thread, thread)) {
        TF_Log(FATAL, "cannot start the thread %s", name);
    }
    pthread_attr_destroy(&attributes);
    return thread;
}

void TF_JoinThread(Thread *thread) {
    if (!thread) return;
    pthread_join(thread->id, NULL);
    free(thread);
}

// Makes an empty file, so that nobody else can take the name. This call has no way to fail, so if
// the file cannot be made, the plugin finds that out when it opens it.
char *TF_GetTempFileName(const char *extension) {
    const char *folder = getenv("TMPDIR");
    char *name;
    if (asprintf(&name, "%s/plugbay-XXXXXX%s%s", folder && *folder ? folder : "/tmp",
                 *extension ? "." : "", extension) < 0) {
        abort();
    }
    int file = mkstemps(name, *extension ? (int)strlen(extension) + 1 : 0);
    if (file < 0) {
        TF_Log(WARNING, "cannot make the temporary file %s: %m; check TMPDIR", name);
    } else {
        close(file);
    }
    return name;
}

uint64_t TF_NowNanos(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t TF_NowMicros(void) { return TF_NowNanos() / 1000; }

uint64_t TF_NowSeconds(void) { return TF_NowNanos() / 1000000000; }

// tensorflow-io 0.37.1 binds the C++ functions of placeholders.txt when it is loaded, but calls them
// only for oss://, which is not offered. The loader refuses any other plugin that needs one.
#define NEVER_CALLED(symbol) \
    void symbol(void) { TF_Log(FATAL, "it called %s, which only TensorFlow has", #symbol); }

PLACEHOLDERS
