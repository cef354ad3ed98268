// Files, directories, readers and writers. The C library is the witness of what is on disk.

#include "check.h"

static plugbay_files *files;

static int is_on_disk(const char *path, const char *expected) {
    char found[64] = "";
    FILE *file = fopen(path, "rb");
    if (!file) return !expected;
    const size_t size = fread(found, 1, sizeof found - 1, file);
    fclose(file);
    return expected && size == strlen(expected) && !strcmp(found, expected);
}

static void whole_files_are_written_read_and_described(void) {
    plugbay_bytes *bytes;
    PlugbayEntry *entry;
    OK(plugbay_files_write(files, "caf\xe9", "hello", 5));
    CHECK(is_on_disk("caf\xe9", "hello"));
    OK(plugbay_files_read(files, "caf\xe9", &bytes));
    CHECK(plugbay_bytes_size(bytes) == 5 && !memcmp(plugbay_bytes_data(bytes), "hello", 5));
    plugbay_bytes_free(bytes);
    OK(plugbay_files_stat(files, "caf\xe9", &entry));
    CHECK(entry->kind == PLUGBAY_KIND_FILE && entry->size == 5 && entry->modified > 0);
    plugbay_entry_free(entry);

    OK(plugbay_files_write(files, "empty", NULL, 0));
    CHECK(is_on_disk("empty", ""));
    FAILS(plugbay_files_read(files, "absent", &bytes), NOT_FOUND, "absent");
    FAILS(plugbay_files_stat(files, "nowhere://x", &entry), UNIMPLEMENTED, "nowhere");
    FAILS(plugbay_files_write(files, "huge", "", (size_t)-1), INVALID_ARGUMENT, "elements");
    CHECK(!bytes && !entry);
}

static void trees_are_made_listed_copied_and_removed(void) {
    plugbay_list *list;
    FAILS(plugbay_files_make_directory(files, "a/b", 0), NOT_FOUND, "a/b");
    FAILS(plugbay_files_make_directory(files, "a/b", 6), INVALID_ARGUMENT, "flag 0x6");
    OK(plugbay_files_make_directory(files, "a/b", PLUGBAY_FILES_RECURSIVE));
    OK(plugbay_files_write(files, "a/b/x.txt", "x", 1));
    OK(plugbay_files_copy(files, "a/b/x.txt", "a/y.txt", 0));

    OK(plugbay_files_list(files, "a", 0, &list));
    CHECK(plugbay_list_count(list) == 2);
    CHECK(plugbay_list_entry(list, 0)->kind == PLUGBAY_KIND_DIRECTORY);
    const PlugbayEntry *second = plugbay_list_entry(list, 1);
    CHECK(second->size == 1 && second->name.length == 5 && !memcmp(second->name.data, "y.txt", 5));
    plugbay_list_free(list);
    OK(plugbay_files_list(files, "a", PLUGBAY_FILES_RECURSIVE, &list));
    SAME(plugbay_list_name(list, 1), "b/x.txt");
    plugbay_list_free(list);
    OK(plugbay_files_glob(files, "a/**/*.txt", &list));
    CHECK(plugbay_list_count(list) == 2);
    SAME(plugbay_list_name(list, 0), "a/b/x.txt");
    plugbay_list_free(list);

    FAILS(plugbay_files_copy(files, "a", "c", 0), FAILED_PRECONDITION, "directory");
    OK(plugbay_files_copy(files, "a", "c", PLUGBAY_FILES_RECURSIVE));
    OK(plugbay_files_rename(files, "c", "d"));
    FAILS(plugbay_files_remove(files, "a", 0), FAILED_PRECONDITION, "a");
    OK(plugbay_files_remove(files, "a", PLUGBAY_FILES_RECURSIVE));
    CHECK(is_on_disk("d/b/x.txt", "x") && is_on_disk("a", NULL) && is_on_disk("c", NULL));
}

static void a_reader_reads_at_any_offset(void) {
    plugbay_reader *reader;
    PlugbayEntry *entry;
    char buffer[4];
    size_t count;
    OK(plugbay_files_write(files, "digits", "0123456789", 10));
    OK(plugbay_reader_open(files, "digits", &reader));
    OK(plugbay_reader_read(reader, 3, buffer, 4, &count));
    CHECK(count == 4 && !memcmp(buffer, "3456", 4));
    OK(plugbay_reader_read(reader, 8, buffer, 4, &count));
    CHECK(count == 2 && !memcmp(buffer, "89", 2));
    OK(plugbay_reader_stat(reader, &entry));
    plugbay_reader_free(reader);
    CHECK(entry->size == 10);
    plugbay_entry_free(entry);
}

static void a_writer_shows_what_its_mode_says(void) {
    plugbay_writer *writer;
    OK(plugbay_writer_open(files, "log", PLUGBAY_WRITE_REPLACE, &writer));
    OK(plugbay_writer_write(writer, "ab", 2));
    CHECK(is_on_disk("log", NULL));
    OK(plugbay_writer_commit(writer));
    FAILS(plugbay_writer_write(writer, "c", 1), FAILED_PRECONDITION, "committed");
    FAILS(plugbay_writer_commit(writer), FAILED_PRECONDITION, "committed");
    plugbay_writer_free(writer);

    OK(plugbay_writer_open(files, "log", PLUGBAY_WRITE_REPLACE, &writer));
    OK(plugbay_writer_write(writer, "abandoned", 9));
    plugbay_writer_free(writer);
    OK(plugbay_writer_open(files, "log", PLUGBAY_WRITE_APPEND, &writer));
    OK(plugbay_writer_write(writer, "cd", 2));
    OK(plugbay_writer_flush(writer));
    CHECK(is_on_disk("log", "abcd"));
    plugbay_writer_free(writer);
    FAILS(plugbay_writer_open(files, "log", PLUGBAY_WRITE_CREATE_NEW, &writer), ALREADY_EXISTS,
          "log");
    FAILS(plugbay_writer_open(files, "log", 0, &writer), INVALID_ARGUMENT, "mode");
}

// $STORE is the C template of a filesystem, as the scheme `store`.
static void options_and_cancellation_hold_only_for_their_handle(const plugbay_runtime *runtime) {
    plugbay_files *other, *stoppable;
    plugbay_cancellation *flag;
    plugbay_bytes *bytes;
    OK(plugbay_runtime_load_plugin(runtime, getenv("STORE"), STRINGS("root", "first")));
    OK(plugbay_files_with_options(files, "store", STRINGS("root", "second"), &other));
    OK(plugbay_files_write(files, "store:///f", "1", 1));
    OK(plugbay_files_write(other, "store:///f", "2", 1));
    CHECK(is_on_disk("first/files/f", "1") && is_on_disk("second/files/f", "2"));

    OK(plugbay_cancellation_new(&flag));
    OK(plugbay_files_with_cancellation(other, flag, &stoppable));
    OK(plugbay_files_write(stoppable, "store:///f", "3", 1));
    plugbay_cancellation_cancel(flag);
    plugbay_cancellation_free(flag);
    FAILS(plugbay_files_read(stoppable, "store:///f", &bytes), CANCELLED, "cancelled");
    OK(plugbay_files_remove(other, "store:///f", 0));
    plugbay_files_free(other);
    plugbay_files_free(stoppable);
}

int main(void) {
    plugbay_runtime *runtime = with_queue(NULL);
    OK(plugbay_files_new(runtime, &files));
    options_and_cancellation_hold_only_for_their_handle(runtime);
    plugbay_runtime_free(runtime);
    whole_files_are_written_read_and_described();
    trees_are_made_listed_copied_and_removed();
    a_reader_reads_at_any_offset();
    a_writer_shows_what_its_mode_says();
    plugbay_files_free(files);
}
