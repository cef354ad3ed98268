// Runtimes, their plugins and devices, and the logger.

#include "check.h"

static size_t find(const plugbay_list *list, const char *name) {
    size_t index = 0;
    while (index < plugbay_list_count(list) && strcmp(plugbay_list_name(list, index), name))
        index++;
    return index;
}

static void the_shipped_plugins_are_found(void) {
    plugbay_runtime *runtime;
    plugbay_list *plugins;
    OK(plugbay_runtime_new(NULL, &runtime));
    OK(plugbay_runtime_plugins(runtime, &plugins));
    plugbay_runtime_free(runtime);

    const size_t index = find(plugins, "gcs");
    const plugbay_plugin_info *gcs = plugbay_list_plugin(plugins, index);
    CHECK(gcs && gcs->struct_size == sizeof *gcs && *gcs->description && gcs->options[0]);
    SAME(gcs->version, plugbay_version());
    SAME(gcs->source, "shipped");
    SAME(gcs->status, "loaded");
    SAME(gcs->schemes[0], "gs");
    CHECK(strstr(gcs->path, "/lib/plugbay/libplugbay_plugin_gcs.so") != NULL);
    CHECK(!gcs->notes[0] && !gcs->device_kinds[0] && !gcs->ops[0]);

    CHECK(!plugbay_list_device(plugins, index) && !plugbay_list_entry(plugins, index));
    const size_t past = plugbay_list_count(plugins);
    CHECK(!plugbay_list_plugin(plugins, past) && !plugbay_list_name(plugins, past));
    plugbay_list_free(plugins);
}

static void a_config_names_plugins_and_options(void) {
    plugbay_config *config;
    plugbay_runtime *runtime;
    plugbay_list *plugins, *devices;
    OK(plugbay_config_new(&config));
    OK(plugbay_config_set_discover(config, 0));
    OK(plugbay_config_set_option(config, "queue", "memory", "65536"));
    FAILS(plugbay_runtime_new(config, &runtime), INVALID_ARGUMENT, "queue");
    OK(plugbay_config_add_plugin(config, getenv("QUEUE")));
    OK(plugbay_config_set_threads(config, 5000));
    FAILS(plugbay_runtime_new(config, &runtime), INVALID_ARGUMENT, "5000 threads");
    CHECK(!runtime);
    OK(plugbay_config_set_threads(config, 2));
    FAILS(plugbay_config_set_option(config, "queue", "journal", "\xff"), INVALID_ARGUMENT, "UTF-8");
    OK(plugbay_runtime_new(config, &runtime));
    plugbay_config_free(config);

    OK(plugbay_runtime_plugins(runtime, &plugins));
    CHECK(plugbay_list_count(plugins) == 3);
    SAME(plugbay_list_plugin(plugins, 0)->device_kinds[0], "queue");
    CHECK(!plugbay_list_plugin(plugins, find(plugins, "cpu"))->path);
    OK(plugbay_runtime_devices(runtime, &devices));
    const plugbay_device_info *second = plugbay_list_device(devices, find(devices, "queue:1"));
    CHECK(second && second->struct_size == sizeof *second && *second->description);
    CHECK(second->total_memory == 65536 && !second->error);
    SAME(second->plugin, "queue");
    plugbay_list_free(devices);
    plugbay_list_free(plugins);
    plugbay_runtime_free(runtime);
}

static void a_plugin_runs_in_a_child_process(void) {
    for (int later = 0; later < 2; later++) {
        plugbay_config *config;
        plugbay_runtime *runtime;
        plugbay_device *device;
        OK(plugbay_config_new(&config));
        OK(plugbay_config_set_option(config, "queue", "isolated_timeout", "60"));
        if (!later) OK(plugbay_config_add_isolated_plugin(config, getenv("QUEUE")));
        // Only an isolated plugin has that option.
        OK(plugbay_runtime_new(later ? NULL : config, &runtime));
        const char *const *options = STRINGS("isolated_timeout", "60");
        if (later) OK(plugbay_runtime_load_isolated_plugin(runtime, getenv("QUEUE"), options));
        OK(plugbay_device_open(runtime, "queue:1", &device));
        plugbay_device_free(device);
        plugbay_runtime_free(runtime);
        plugbay_config_free(config);
    }
}

static void what_is_missing_is_named(void) {
    plugbay_runtime *runtime = with_queue(STRINGS("driver", "off"));
    plugbay_device *device;
    plugbay_list *devices;
    FAILS(plugbay_runtime_load_plugin(runtime, "./absent.so", NULL), NOT_FOUND, "absent.so");
    FAILS(plugbay_runtime_load_plugin(runtime, "x", STRINGS("key")), INVALID_ARGUMENT, "no value");
    FAILS(plugbay_device_open(runtime, "tpu:0", &device), NOT_FOUND, "tpu");
    FAILS(plugbay_device_open(runtime, "queue", &device), UNAVAILABLE, "not installed");
    OK(plugbay_runtime_devices(runtime, &devices));
    CHECK(strstr(plugbay_list_device(devices, find(devices, "queue"))->error, "driver") != NULL);
    plugbay_list_free(devices);
    plugbay_runtime_free(runtime);
}

static PlugbayError *talkative(const PlugbayHost *host) {
    PlugbayPlugin plugin = {.struct_size = sizeof plugin,
                            .abi_major = PLUGBAY_ABI_MAJOR,
                            .name = PLUGBAY_STR("talkative"),
                            .version = PLUGBAY_STR("1")};
    PlugbayError *error = host->declare(host, &plugin);
    host->log(host, PLUGBAY_LOG_WARNING, plugbay_str("heard"));
    host->log(host, PLUGBAY_LOG_INFO, plugbay_str("unheard"));
    return error;
}

static void hear(void *count, uint32_t level, const char *message) {
    CHECK(level == PLUGBAY_LOG_WARNING);
    SAME(message, "plugin talkative: heard");
    ++*(int *)count;
}

static void a_linked_plugin_logs_to_the_program(void) {
    static int count;
    FAILS(plugbay_set_logger(9, hear, &count), INVALID_ARGUMENT, "9");
    OK(plugbay_set_logger(PLUGBAY_LOG_WARNING, hear, &count));
    FAILS(plugbay_set_logger(PLUGBAY_LOG_DEBUG, hear, &count), ALREADY_EXISTS, "logger");
    plugbay_runtime *runtime = with_queue(NULL);
    OK(plugbay_runtime_link_plugin(runtime, talkative));
    CHECK(count == 1);
    plugbay_runtime_free(runtime);
}

int main(void) {
    the_shipped_plugins_are_found();
    a_config_names_plugins_and_options();
    a_plugin_runs_in_a_child_process();
    what_is_missing_is_named();
    a_linked_plugin_logs_to_the_program();
}
