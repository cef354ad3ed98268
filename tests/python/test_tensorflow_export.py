"""Stock TensorFlow works on Plugbay's schemes.

The functions that take `tf` run in one process that has TensorFlow. What they leave in a store is
read back by that store's own client, and what they see is compared with TensorFlow's local files.
"""

import signal
import subprocess
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import cloud_servers
import fault_proxy
import staging
import store_double
import tensorflow_tools
from cloud_buckets import AzureBucket, S3Bucket
from command import Plugbay, built
from web_site import Site

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def minio(emulator):
    """A proxy of MinIO, which counts requests."""
    server = emulator(cloud_servers.minio)
    with fault_proxy.Server(lambda request: fault_proxy.forward(server, request)) as proxy:
        yield proxy, S3Bucket(server).variables(proxy.url)


@pytest.fixture(scope="module")
def user(tensorflow_installed, tmp_path_factory, minio, emulator):
    """Someone who has the package, keys for both stores, and a scaffolded plugin installed."""
    folder = tmp_path_factory.mktemp("tensorflow")
    plugbay = Plugbay(built("plugbay"), folder)
    plugbay("install", tensorflow_tools.scaffold(plugbay, "mine"))
    azure = AzureBucket(emulator(cloud_servers.azurite)).variables()
    return plugbay.using(minio[1], azure, PYTHONPATH=str(staging.FOLDER))


def register(tf):
    import plugbay.tensorflow

    return plugbay.tensorflow.register()


@pytest.fixture(scope="module")
def run(user):
    """Runs a function in TensorFlow. The process must end well after all the tests."""
    with tensorflow_tools.session(user) as session:
        session(register)
        yield session
        assert session.end() == 0, session.log.read_text()


@dataclass(frozen=True)
class Root:
    """An empty directory, and a way to read its files that does not pass through Plugbay."""

    uri: str
    contents: Callable[[], dict[str, bytes]]


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def objects_in(bucket):
    return {key: data for key, data in bucket.contents().items() if not key.endswith("/")}


def folder_in(user, plugin):
    folder = tensorflow_tools.store_of(user, plugin) / uuid.uuid4().hex
    folder.mkdir(parents=True)
    return folder


@pytest.fixture(params=["s3", "mine"])
def root(request, user):
    if request.param != "mine":
        bucket = request.getfixturevalue(request.param)
        return Root(bucket.uri, lambda: objects_in(bucket))
    folder = folder_in(user, "mine")
    return Root(f"mine:///{folder.name}", lambda: files_in(folder))


on_every_root = pytest.mark.parametrize("root", ["s3", "az", "mine"], indirect=True)


def write(tf, uri, data, mode="wb"):
    tf.io.gfile.makedirs(uri.rpartition("/")[0])
    with tf.io.gfile.GFile(uri, mode) as file:
        file.write(data)


def read(tf, uri):
    with tf.io.gfile.GFile(uri, "rb") as file:
        return file.read()


def outcome(tf, call, *args):
    """What a call returns, or the name of TensorFlow's error."""
    try:
        return call(*args)
    except tf.errors.OpError as error:
        return type(error).__name__


def test_files_are_written_read_and_appended_to(run, root):
    large = np.random.default_rng(0).bytes(20 << 20)

    def work(tf, root):
        write(tf, f"{root}/large", large)
        write(tf, f"{root}/empty", b"")
        write(tf, f"{root}/a b+%41?#ä", b"longer than what replaces it")
        write(tf, f"{root}/a b+%41?#ä", b"odd")
        for part in (b"one\n", b"", b"two\n"):
            write(tf, f"{root}/log", part, "ab")
        with tf.io.gfile.GFile(f"{root}/log", "ab") as file:
            file.write(b"three")
            position = file.tell()
        with tf.io.gfile.GFile(f"{root}/large", "rb") as file:
            file.seek(len(large) - 3)
            tail = file.read(10), file.read(10)
        lines = tf.io.gfile.GFile(f"{root}/log").readlines()
        whole = tf.io.read_file(f"{root}/large").numpy() == large
        return position, tail, lines, whole, read(tf, f"{root}/empty")

    assert run(work, root.uri) == (13, (large[-3:], b""), ["one\n", "two\n", "three"], True, b"")
    written = {"large": large, "empty": b"", "a b+%41?#ä": b"odd", "log": b"one\ntwo\nthree"}
    assert root.contents() == written


NAMES = ["a.txt", "b.txt", "c.bin", "{a,b}", "[x", "]", "-", "!", "é", "d/a.txt", "d/e/a.txt"]
PATTERNS = ["*", "*.txt", "?.*", "[a-b].txt", "[^a].*", "[!a].*", "*/a.txt", "**/a.txt", "d/**"]
PATTERNS += ["{a,b}", "{*", "[[]x", "[x*", r"[\]a]", r"[a\-c]", r"[\!]", r"\[*", "d", "no/*", "no"]
PATTERNS += ["[[[*", "*/[a].txt"]


def test_glob_walk_and_stat_see_what_they_see_in_a_local_folder(run, root, tmp_path):
    def look(tf, root):
        gfile = tf.io.gfile
        for name in NAMES:
            write(tf, f"{root}/{name}", name)
        gfile.mkdir(f"{root}/hollow")
        gfile.mkdir(f"{root}/hollow")

        def relative(uris):
            return sorted(uri.removeprefix(root) for uri in uris)

        described = gfile.stat(f"{root}/d/a.txt")
        return {
            **{
                it: outcome(tf, lambda it=it: relative(gfile.glob(f"{root}/{it}")))
                for it in PATTERNS
            },
            "walk": sorted((*relative([t]), sorted(d), sorted(f)) for t, d, f in gfile.walk(root)),
            "stat": (described.length, described.is_directory, described.mtime_nsec > 10**18),
            "kinds": [
                (gfile.exists(f"{root}/{name}"), gfile.isdir(f"{root}/{name}"))
                for name in ("a.txt", "d", "d/", "hollow", "no", "a.txt/below")
            ],
        }

    expected = run(look, str(tmp_path))
    assert expected["*/a.txt"] == ["/d/a.txt"] and len(expected["walk"]) == 4
    assert run(look, root.uri) == expected


def test_copy_and_rename(run, root, tmp_path):
    (tmp_path / "local").write_bytes(b"from a local file")

    def work(tf, root, local):
        gfile = tf.io.gfile
        for name in ("a", "a2", "old", "d/x", "d/e/y"):
            write(tf, f"{root}/{name}", name)
        gfile.copy(f"{root}/a", f"{root}/copy")
        gfile.copy(f"{root}/a", f"{root}/old", overwrite=True)
        gfile.copy(f"{root}/a2", f"{root}/d", overwrite=True)
        gfile.rename(f"{root}/a", f"{root}/moved")
        gfile.rename(f"{root}/moved", f"{root}/moved", overwrite=True)
        gfile.rename(f"{root}/d", f"{root}/tree")
        gfile.copy(f"{local}/local", f"{root}/up")
        gfile.copy(f"{root}/a2", f"{local}/down")
        gfile.remove(f"{root}/copy")

    run(work, root.uri, str(tmp_path))
    tree = {"tree/x": b"d/x", "tree/e/y": b"d/e/y", "tree/a2": b"a2"}
    flat = {"moved": b"a", "old": b"a", "a2": b"a2", "up": b"from a local file"}
    assert root.contents() == flat | tree
    assert (tmp_path / "down").read_bytes() == b"a2"


def test_failures_have_the_codes_that_local_files_give(run, root, tmp_path):
    def fail(tf, root):
        gfile = tf.io.gfile
        write(tf, f"{root}/d/file", b"abc")
        missing, folder, file = f"{root}/no", f"{root}/d", f"{root}/d/file"
        return [
            outcome(tf, read, tf, missing),
            outcome(tf, read, tf, folder),
            outcome(tf, gfile.stat, missing),
            outcome(tf, gfile.listdir, missing),
            outcome(tf, gfile.remove, missing),
            outcome(tf, gfile.remove, folder),
            outcome(tf, gfile.rmtree, missing),
            outcome(tf, gfile.rename, missing, f"{root}/other"),
            outcome(tf, gfile.copy, missing, f"{root}/other"),
            outcome(tf, gfile.copy, file, file),
            outcome(tf, gfile.makedirs, file),
            outcome(tf, lambda: list(tf.data.TFRecordDataset(file))),
        ]

    expected = run(fail, str(tmp_path))
    assert None not in expected
    assert run(fail, root.uri) == expected
    assert root.contents() == {"d/file": b"abc"}


def test_a_recursive_delete_stays_inside_its_target(run, root):
    def work(tf, root):
        for name in ("p/r/a", "p/r/deep/b", "p/r2/b", "p/r.txt", "top"):
            write(tf, f"{root}/{name}", name)
        tf.io.gfile.rmtree(f"{root}/p/r")
        top = "/".join(root.split("/")[:3])
        refusals = [outcome(tf, tf.io.gfile.rmtree, uri) for uri in (top, f"{top}/")]
        return tf.io.gfile.exists(f"{root}/p/r"), refusals

    assert run(work, root.uri) == (False, ["InvalidArgumentError"] * 2)
    assert root.contents() == {name: name.encode() for name in ("p/r2/b", "p/r.txt", "top")}


@pytest.mark.parametrize("call", ["mkdir", "makedirs"])
def test_mkdir_in_a_missing_bucket_fails_at_once(run, minio, call):
    requests = minio[0].requests
    requests.clear()
    failure = run(lambda tf: outcome(tf, getattr(tf.io.gfile, call), "s3://no-such-bucket/a/b"))
    assert failure == "NotFoundError"
    assert 0 < len(requests) < 12


def test_records_are_read_in_parallel(run, root):
    def work(tf, root):
        for shard in range(6):
            with tf.io.TFRecordWriter(f"{root}/{shard}.tfrecord") as writer:
                for number in range(shard, 1200, 6):
                    writer.write(b"%d " % number * number)
        shards = tf.data.Dataset.list_files(f"{root}/*.tfrecord")
        return list(tf.data.TFRecordDataset(shards, num_parallel_reads=4).as_numpy_iterator())

    assert sorted(run(work, root.uri)) == sorted(b"%d " % n * n for n in range(1200))
    assert len(root.contents()) == 6


def test_a_checkpoint_manager_saves_prunes_and_restores(run, root):
    def work(tf, root):
        weights = tf.Variable(tf.zeros([300, 300]))
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=weights), f"{root}/run", 2)
        for step in range(1, 4):
            weights.assign(tf.fill([300, 300], float(step)))
            manager.save()
        restored = tf.Variable(tf.zeros([300, 300]))
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=restored), f"{root}/run", 2)
        return manager.restore_or_initialize(), restored.numpy()

    latest, restored = run(work, root.uri)
    assert latest == f"{root.uri}/run/ckpt-3"
    np.testing.assert_array_equal(restored, np.full((300, 300), 3, np.float32), strict=True)
    kept = {f"run/ckpt-{n}.{part}" for n in (2, 3) for part in ("index", "data-00000-of-00001")}
    assert root.contents().keys() == kept | {"run/checkpoint"}


def test_a_saved_model_is_saved_and_loaded(run, root):
    def work(tf, root):
        write(tf, f"{root}/words", b"an asset")
        model = tf.Module()
        model.w = tf.Variable([[1.0, 2.0], [3.0, 4.0]])
        model.words = tf.saved_model.Asset(f"{root}/words")
        signature = [tf.TensorSpec([None, 2])]
        model.apply = tf.function(lambda x: x @ model.w, signature, autograph=False)
        tf.saved_model.save(model, f"{root}/model")
        loaded = tf.saved_model.load(f"{root}/model")
        return loaded.apply([[1.0, 10.0]]).numpy().tolist()

    assert run(work, root.uri) == [[31.0, 42.0]]
    saved = root.contents()
    assert saved["model/assets/words"] == b"an asset"
    assert {"model/saved_model.pb", "model/variables/variables.index"} < saved.keys()


def steps_in(tf, file):
    events = tf.compat.v1.train.summary_iterator(file)
    return [event.step for event in events if event.HasField("summary")]


def test_a_summary_is_readable_once_it_is_flushed(run, root, tmp_path):
    def log(tf, root, step):
        kept = vars(sys.modules["__main__"]).setdefault("kept", {})
        writer = kept.get(root) or kept.setdefault(root, tf.summary.create_file_writer(root))
        with writer.as_default():
            tf.summary.scalar("loss", 1 / step, step)
        writer.flush()
        return steps_in(tf, *tf.io.gfile.glob(f"{root}/events.*"))

    for step, expected in ((1, [1]), (2, [1, 2]), (3, [1, 2, 3])):
        assert run(log, f"{root.uri}/logs", step) == expected
        (events,) = root.contents().values()
        (tmp_path / "events").write_bytes(events)
        assert run(steps_in, str(tmp_path / "events")) == expected


def flush_often(tf, uri, mode="wb"):
    """Leaves a file open, after 30 flushes of a line each."""
    file = vars(sys.modules["__main__"])["left_open"] = tf.io.gfile.GFile(uri, mode)
    for number in range(30):
        file.write(b"%d\n" % number)
        file.flush()


LINES = b"".join(b"%d\n" % number for number in range(30))


@on_every_root
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_a_flush_that_returned_survives_a_kill(run, root, mode):
    def work(tf, uri):
        import os

        write(tf, uri, b"old\n")
        if (child := os.fork()) == 0:
            try:
                flush_often(tf, uri, mode)
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)

    run(work, f"{root.uri}/log")
    assert root.contents() == {"log": (b"old\n" if mode == "ab" else b"") + LINES}


@on_every_root
@pytest.mark.parametrize("old", [None, b"old "])
def test_of_two_appenders_each_is_kept_or_told(run, root, old):
    def work(tf, uri):
        if old:
            write(tf, uri, old)
        slow, quick = tf.io.gfile.GFile(uri, "a"), tf.io.gfile.GFile(uri, "a")
        slow.write("slow ")
        quick.write("quick ")
        quick.flush()
        return outcome(tf, slow.flush)

    failure = run(work, f"{root.uri}/log")
    assert failure in (None, "AbortedError", "AlreadyExistsError")
    assert root.contents() == {"log": (old or b"") + b"quick " + (b"" if failure else b"slow ")}


@on_every_root
def test_an_open_file_follows_a_rename_as_a_local_one_does(run, root, tmp_path):
    def work(tf, root):
        gfile = tf.io.gfile
        gfile.makedirs(f"{root}/d")
        file, bystander = gfile.GFile(f"{root}/d/first", "w"), gfile.GFile(f"{root}/d2", "w")
        file.write("never flushed, ")
        bystander.write("stays ")
        gfile.rename(f"{root}/d/first", f"{root}/d/second")
        file.write("flushed, ")
        file.flush()
        file.write("pending, ")
        gfile.rename(f"{root}/d", f"{root}/e")
        file.write("last")
        bystander.write("put")
        file.close()
        bystander.close()

    run(work, str(tmp_path))
    run(work, root.uri)
    expected = {"e/second": b"never flushed, flushed, pending, last", "d2": b"stays put"}
    assert root.contents() == files_in(tmp_path) == expected


@on_every_root
@pytest.mark.parametrize("change", ["remove", "rmtree", "replace"])
def test_an_open_file_that_is_removed_stays_gone(run, root, change):
    def work(tf, root):
        gfile = tf.io.gfile
        write(tf, f"{root}/d/other", "other")
        idle, busy = (gfile.GFile(f"{root}/d/{name}", "w") for name in ("idle", "busy"))
        for file in (idle, busy):
            file.write("before")
        if change == "rmtree":
            gfile.rmtree(f"{root}/d")
        else:
            gfile.remove(f"{root}/d/idle")
            if change == "remove":
                gfile.remove(f"{root}/d/busy")
            else:
                gfile.rename(f"{root}/d/other", f"{root}/d/busy", overwrite=True)
        return outcome(tf, idle.close), outcome(tf, busy.write, "after")

    assert run(work, root.uri) == (None, "AbortedError")
    left = {"remove": {"d/other": b"other"}, "rmtree": {}, "replace": {"d/busy": b"other"}}
    assert root.contents() == left[change]


@on_every_root
def test_a_rename_by_another_process_is_the_error_of_the_next_flush(run, user, root):
    def start(tf, uri):
        flush_often(tf, uri)
        sys.modules["__main__"].left_open.write("pending")

    def go_on(tf):
        return outcome(tf, sys.modules["__main__"].left_open.flush)

    run(start, f"{root.uri}/log")
    user("fs", "mv", f"{root.uri}/log", f"{root.uri}/moved")
    assert run(go_on) == "AbortedError"
    assert root.contents() == {"moved": LINES}


def test_a_rename_spares_what_is_written_to_its_source_meanwhile(run, s3, minio, monkeypatch):
    proxy, answer = minio[0], minio[0].answer

    def interfere(request):
        reply = answer(request)
        if request.method == "PUT" and request.path.endswith("/target"):
            s3.put("source", b"newer")
        return reply

    s3.put("source", b"older")
    monkeypatch.setattr(proxy, "answer", interfere)
    rename = (s3 / "source", s3 / "target")
    assert run(lambda tf, *uris: outcome(tf, tf.io.gfile.rename, *uris), *rename) == "AbortedError"
    assert s3.get("source") == b"newer"


REPLACE, CREATE_NEW, TRUNCATE, APPEND = 0x80, 0x100, 0x200, 0x400


@pytest.mark.parametrize(
    ("can", "mode"),
    [(can | APPEND, mode) for can in (TRUNCATE, REPLACE) for mode in ("wb", "ab")]
    + [(TRUNCATE, "wb")],
)
def test_a_scheme_that_can_add_to_a_file_shows_every_flush(run, user, tmp_path, can, mode):
    """The plugin is a double of a store, under a new name and with only these ways to write."""
    name = f"can{can}{mode}"
    library = store_double.build(tmp_path, name=name)
    without = (REPLACE | CREATE_NEW | TRUNCATE | APPEND) & ~can
    options = {"journal": str(tmp_path / "journal"), "without": str(without)}

    def work(tf):
        import plugbay

        plugbay.load_plugin(library, options)
        register(tf)
        write(tf, f"{name}://bucket/log", b"old\n")
        flush_often(tf, f"{name}://bucket/log", mode)

    run(work)
    journal = ("--plugin", library, "--option", f"{name}.journal={options['journal']}")
    seen = user("fs", "cat", f"{name}://bucket/log", *journal).stdout.encode()
    assert seen == (b"old\n" if mode == "ab" else b"") + LINES


@pytest.mark.parametrize("can", [TRUNCATE, CREATE_NEW])
def test_an_append_that_would_risk_the_old_content_is_refused(run, user, tmp_path, can):
    name, journal = f"only{can}", tmp_path / "journal"
    library = store_double.build(tmp_path, name=name)
    without = (REPLACE | CREATE_NEW | TRUNCATE | APPEND) & ~can

    def work(tf):
        import plugbay

        plugbay.load_plugin(library, {"journal": str(journal), "without": str(without)})
        register(tf)
        file = sys.modules["__main__"].flushed = tf.io.gfile.GFile(f"{name}://bucket/log", "w")
        file.write("old")
        file.flush()
        return outcome(tf, write, tf, f"{name}://bucket/log", "new", "a")

    assert run(work) == "UnimplementedError"
    options = ("--plugin", library, "--option", f"{name}.journal={journal}")
    assert user("fs", "cat", f"{name}://bucket/log", *options).stdout == "old"


def test_a_file_that_is_freed_without_a_close_is_kept(run, root):
    run(lambda tf, uri: tf.io.gfile.GFile(uri, "w").write("kept"), f"{root.uri}/file")
    assert root.contents() == {"file": b"kept"}


def test_closing_twice_and_a_late_flush_are_harmless(run, root):
    def work(tf, uri):
        from tensorflow.python.lib.io import _pywrap_file_io

        file = _pywrap_file_io.WritableFile(uri, "w")
        file.append(b"first")
        file.close()
        write(tf, uri, b"someone else's")
        file.close()
        file.flush()
        return outcome(tf, file.append, b"late")

    assert run(work, f"{root.uri}/file") == "FailedPreconditionError"
    assert root.contents() == {"file": b"someone else's"}


def test_a_failed_upload_is_an_error_of_the_close(run):
    failure = run(lambda tf: outcome(tf, tf.io.write_file, "s3://no-such-bucket/closed", "lost"))
    assert failure == "NotFoundError"


def test_a_failure_with_no_call_to_report_it_fails_the_process(user, tmp_path):
    script = f"""
import ctypes, plugbay.tensorflow, tensorflow as tf
plugbay.tensorflow.register()
tf.io.gfile.GFile("s3://no-such-bucket/freed", "w").write("lost")
for uri in ("s3://no-such-bucket/leaked", {str(tmp_path / "local")!r}):
    file = tf.io.gfile.GFile(uri, "w")
    file.write("pending")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))
"""
    done = tensorflow_tools.interpreter(user).attempt("-c", script)
    freed, leaked = (line for line in done.stderr.splitlines() if line.startswith("plugbay:"))
    assert "no-such-bucket/freed" in freed and "no-such-bucket/leaked" in leaked
    assert done.returncode == 74
    assert (tmp_path / "local").read_text() == "pending"


def test_a_forked_child_works_and_leaves_its_parents_file_alone(run, s3):
    def work(tf, root):
        import os

        file = tf.io.gfile.GFile(f"{root}/parent", "w")
        file.write("before, ")
        if (child := os.fork()) == 0:
            try:
                failure = outcome(tf, file.write, "the child's")
                del file
                write(tf, f"{root}/child", failure)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        file.write("after")
        file.close()

    run(work, s3.uri)
    assert s3.contents() == {"parent": b"before, after", "child": b"FailedPreconditionError"}


def test_a_file_becomes_a_tensor_without_a_read(run, root):
    def work(tf, uri):
        write(tf, uri, np.arange(5, dtype=np.float32).tobytes())
        return tf.raw_ops.ImmutableConst(dtype="float32", shape=[5], memory_region_name=uri).numpy()

    assert run(work, f"{root.uri}/floats").tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("framing", ["length", "chunks"])
def test_a_web_address_with_a_query_is_read(run, serve, tmp_path, framing):
    (tmp_path / "file").write_bytes(b"served")
    url = f"{serve(Site(tmp_path, ranges=False, framing=framing)).url}/file?signature=1"
    seen = run(
        lambda tf: (read(tf, url), tf.io.gfile.glob(url), outcome(tf, tf.io.gfile.remove, url))
    )
    assert seen == (b"served", [url], "UnimplementedError")


def test_a_later_call_adds_only_the_new_schemes(run, user):
    library = tensorflow_tools.scaffold(user, "my-other")
    folder = folder_in(user, "my-other")

    def work(tf, library, root):
        import plugbay

        again = register(tf)
        plugbay.load_plugin(library)
        added = register(tf)
        write(tf, f"{root}/file", b"dotted")
        return again, added, tf.io.gfile.glob(f"{root}/*")

    root = f"my.other:///{folder.name}"
    assert run(work, library, root) == ([], ["my.other"], [f"{root}/file"])
    assert files_in(folder) == {"file": b"dotted"}


def test_tensorflows_own_library_serves_a_plugin_in_its_process(run, folder_plugin):
    def work(tf, library):
        import plugbay

        try:
            plugbay.Runtime(plugins=[library])
        except OSError as error:
            return str(error), "memfd:plugbay" in Path("/proc/self/maps").read_text()

    refusal, has_stand_in = run(work, folder_plugin())
    assert "TF_Log" in refusal and not has_stand_in


def test_a_tensorflow_plugin_cannot_spoil_a_later_import(user, folder_plugin):
    script = f"import plugbay; plugbay.load_plugin({str(folder_plugin())!r})"
    assert (
        "import tensorflow first" in tensorflow_tools.interpreter(user).attempt("-c", script).stderr
    )


def test_a_script_gets_its_options_keeps_open_files_and_exits_with_0(user, s3):
    script = f"""
import ctypes, plugbay, plugbay.tensorflow, tensorflow as tf
own = set(tf.io.gfile.get_registered_schemes())
runtime = plugbay.Runtime(options={{"object-store.s3.endpoint": {s3.server!r}}})
added = plugbay.tensorflow.register(runtime)
assert {{"s3", "az", "http", "https", "mine"}} <= set(added) and not own & set(added)
assert own | set(added) == set(tf.io.gfile.get_registered_schemes())
for name in ("global", "leaked"):
    file = tf.io.gfile.GFile({s3.uri!r} + "/" + name, "w")
    for number in range(50):
        file.write("x")
        file.flush()
    file.write(name)
    globals()[name + "_file"] = file
# Python never frees this one.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked_file))
"""
    elsewhere = user.using(AWS_ENDPOINT_URL=f"http://{cloud_servers.nowhere()}")
    tensorflow_tools.interpreter(elsewhere)("-c", script)
    assert s3.contents() == {name: b"x" * 50 + name.encode() for name in ("global", "leaked")}


def test_open_files_are_closed_before_a_later_plugin_is_torn_down(user):
    library = tensorflow_tools.scaffold(user, "late")
    early, late = folder_in(user, "mine"), folder_in(user, "late")
    script = f"""
import ctypes, plugbay.tensorflow
plugbay.plugins()
plugbay.tensorflow.register()
import tensorflow as tf
tf.io.write_file("mine:///{early.name}/file", "first")
plugbay.load_plugin({str(library)!r})
# A double of that plugin's static destructors: nothing works once it has run.
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc._exit, None, None)
plugbay.tensorflow.register()
file = tf.io.gfile.GFile("late:///{late.name}/file", "w")
file.write("kept")
ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))
"""
    tensorflow_tools.interpreter(user)("-c", script)
    assert (files_in(early), files_in(late)) == ({"file": b"first"}, {"file": b"kept"})


def test_the_archives_library_works_without_the_python_package(user, s3, release):
    s3.put("file", b"through the library")
    library = release.prefix / "lib/libplugbay_tensorflow_export.so"
    script = f"""
import tensorflow as tf
tf.experimental.register_filesystem_plugin({str(library)!r})
print(tf.io.gfile.GFile({s3 / "file"!r}).read(), "mine" in tf.io.gfile.get_registered_schemes())
"""
    done = tensorflow_tools.interpreter(user.using(PYTHONPATH=None))("-c", script)
    assert done.stdout == "through the library True\n"


@pytest.mark.parametrize("name", ["libplugbay_tensorflow_export.so", "libplugbay_python.so"])
def test_nothing_of_tensorflow_is_linked(name):
    imports = subprocess.check_output(["nm", "-D", "--undefined-only", built(name)], text=True)
    needed = subprocess.check_output(["readelf", "-d", built(name)], text=True)
    assert "malloc" in imports and "TF_" not in imports
    assert "libc.so" in needed and "libtensorflow" not in needed
