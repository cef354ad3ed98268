// What a C program has that a Rust one does not: exit handlers, and a SIGPIPE that kills.
// Usage: process exit URI MODEL, or process hangup URI.

#define _POSIX_C_SOURCE 200809L
#include "check.h"

#include <signal.h>

static const char *uri;
static plugbay_files *files;
static plugbay_plan *plan;
static plugbay_tensors *inputs;

static void run_and_write(const char *text) {
    plugbay_cancellation *flag;
    plugbay_tensors *outputs;
    OK(plugbay_cancellation_new(&flag));
    OK(plugbay_plan_run(plan, inputs, flag, &outputs));
    HOLDS(plugbay_tensors_at(outputs, 0), -1, -2);
    plugbay_tensors_free(outputs);
    plugbay_cancellation_cancel(flag);
    FAILS(plugbay_plan_run(plan, inputs, flag, &outputs), CANCELLED, "cancelled");
    plugbay_cancellation_free(flag);
    OK(plugbay_files_write(files, uri, text, strlen(text)));
}

// The thread's own variables have been destroyed by now.
static void at_exit(void) {
    run_and_write("last");
    plugbay_tensors_free(inputs);
    plugbay_plan_free(plan);
    plugbay_files_free(files);
}

static void work_now_and_at_exit(const plugbay_runtime *runtime, const char *path) {
    plugbay_device *cpu = opened(runtime, "cpu");
    plugbay_tensor *x = vector(cpu, FLOATS(1, 2));
    plugbay_model *model;
    OK(plugbay_model_load(files, path, &model));
    OK(plugbay_plan_new(model, cpu, 0, NULL, &plan));
    OK(plugbay_tensors_new(&inputs));
    OK(plugbay_tensors_set(inputs, "x", x));
    plugbay_model_free(model);
    plugbay_tensor_free(x);
    plugbay_device_free(cpu);
    run_and_write("first");
    CHECK(atexit(at_exit) == 0);
}

static void upload_to_a_server_that_hangs_up(void) {
    static char content[3000000];
    plugbay_files *hasty;
    sigset_t blocked;
    OK(plugbay_files_with_options(files, "s3", STRINGS("retry_delay", "0.001"), &hasty));
    CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
    FAILS(plugbay_files_write(hasty, uri, content, sizeof content), UNAVAILABLE, uri);
    plugbay_files_free(hasty);
    plugbay_files_free(files);
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, SIGPIPE));
    CHECK(signal(SIGPIPE, SIG_DFL) == SIG_DFL);
}

int main(int count, char **arguments) {
    plugbay_runtime *runtime;
    CHECK(count >= 3);
    uri = arguments[2];
    OK(plugbay_runtime_new(NULL, &runtime));
    OK(plugbay_files_new(runtime, &files));
    if (strcmp(arguments[1], "exit") == 0) {
        work_now_and_at_exit(runtime, arguments[3]);
    } else {
        upload_to_a_server_that_hangs_up();
    }
    plugbay_runtime_free(runtime);
}
