"""s3:// and az:// outlast any failure that may pass, and lose nothing to one that does not."""

import random
import signal
import subprocess
import threading
from dataclasses import replace
from functools import partial

import pytest

from command import HANG
from fault_proxy import Flaky, Reply, forward

pytestmark = pytest.mark.parametrize("bucket", ["s3", "az"], indirect=True)

QUICK = ("--option", "object-store.retry_delay=0.001")
MIB = 2**20
CONTENT = random.Random(0).randbytes(3 * MIB)
LARGE = CONTENT * 6


@pytest.fixture
def sound(bucket):
    return partial(forward, bucket.server)


@pytest.fixture
def proxy(serve, sound):
    return serve(sound)


@pytest.fixture
def plugbay(plugbay, bucket, proxy):
    return plugbay.using(bucket.variables(proxy.url))


def is_part(request):
    return "partNumber" in request.query or "blockid" in request.query


def is_join(request):
    is_s3s = request.method == "POST" and "uploadId" in request.query
    return is_s3s or request.query.get("comp") == "blocklist"


def uploads_left(bucket):
    """Azure has no request that aborts an upload."""
    if bucket.scheme == "az":
        return []
    return bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix="f").get("Uploads", [])


def once(is_meant, fault, sound):
    """An answer that is `fault` for the first request that `is_meant`."""
    unused = threading.Lock()
    return lambda it: fault(it) if is_meant(it) and unused.acquire(blocking=False) else sound(it)


def test_a_cut_body_is_resumed_where_it_stopped_on_the_same_version(plugbay, bucket, proxy, sound):
    bucket.put("f", CONTENT)
    proxy.answer = once(
        lambda it: "range" in it.headers, lambda it: replace(sound(it), cut=1000), sound
    )

    plugbay("fs", "cp", bucket / "f", "f", *QUICK)

    assert (plugbay.folder / "f").read_bytes() == CONTENT
    [resumed] = [it for it in proxy.requests if "=1000-" in it.headers.get("range", "")]
    assert "if-match" in resumed.headers


def test_a_body_that_is_always_cut_is_an_error_and_not_an_end(plugbay, bucket, proxy, sound):
    bucket.put("f", CONTENT[:5000])
    proxy.answer = lambda it: replace(sound(it), cut=10) if "range" in it.headers else sound(it)

    assert "tried 9 times" in plugbay.fails("fs", "cp", bucket / "f", "f", *QUICK)
    assert not (plugbay.folder / "f").exists()


@pytest.mark.parametrize("ignored", [(), ("if-match",)], ids=["heeded", "ignored"])
def test_an_object_replaced_during_a_read_is_an_error(plugbay, bucket, proxy, sound, ignored):
    bucket.put("f", CONTENT)

    def then_replace(request):
        reply = sound(request)
        bucket.put("f", CONTENT[::-1])
        return reply

    def latest(_):
        etag = {"etag": '"other"', "content-range": f"bytes {MIB}-{3 * MIB - 1}/{3 * MIB}"}
        return Reply(206, CONTENT[::-1][MIB:], etag)

    later = lambda it: latest(it) if set(ignored) & set(it.headers) else sound(it)  # noqa: E731
    proxy.answer = once(lambda it: "range" in it.headers, then_replace, later)

    assert "replaced" in plugbay.fails("fs", "cp", bucket / "f", "f")
    plugbay.using(bucket.variables())("fs", "cp", bucket / "f", "f")
    assert (plugbay.folder / "f").read_bytes() == CONTENT[::-1]


def test_a_server_that_ignores_ranges_gives_the_right_bytes(plugbay, bucket, proxy, sound):
    bucket.put("f", CONTENT)
    etag = {"etag": '"whole"'}
    proxy.answer = lambda it: Reply(200, CONTENT, etag) if "range" in it.headers else sound(it)

    plugbay("fs", "cp", bucket / "f", "f")

    assert (plugbay.folder / "f").read_bytes() == CONTENT


def test_the_body_of_a_416_is_not_an_empty_objects_content(plugbay, bucket, proxy, sound):
    bucket.put("f", b"")
    refusal = Reply(416, b"<Error><Code>InvalidRange</Code></Error>")
    proxy.answer = lambda it: refusal if "range" in it.headers else sound(it)

    assert plugbay("fs", "cat", bucket / "f").stdout == ""


def test_a_stalled_request_is_tried_again(plugbay, bucket, proxy, sound):
    bucket.put("f", b"content")
    proxy.answer = once(lambda _: True, proxy.hang, sound)

    done = plugbay("fs", "cat", bucket / "f", "--option", "object-store.timeout=1", *QUICK)

    assert done.stdout == "content"


def test_a_body_that_is_corrupted_on_its_way_is_sent_again(plugbay, bucket, proxy, sound):
    (plugbay.folder / "f").write_bytes(CONTENT)

    def corrupt(request):
        reply = sound(replace(request, body=request.body[::-1]))
        # Azurite refuses it under a code that Azure does not use.
        return replace(
            reply, body=reply.body.replace(b"InvalidOperation", b"Md5Mismatch"), headers={}
        )

    proxy.answer = once(lambda it: it.body, corrupt, sound)

    plugbay("fs", "cp", "f", bucket / "f", *QUICK)

    assert bucket.get("f") == CONTENT


@pytest.mark.parametrize("is_meant", [is_part, is_join])
def test_a_failed_move_keeps_both_files_and_no_parts(plugbay, bucket, proxy, sound, is_meant):
    bucket.put("f", b"old")
    (plugbay.folder / "f").write_bytes(LARGE)
    proxy.answer = lambda it: Reply(500) if is_meant(it) else sound(it)

    assert "500" in plugbay.fails("fs", "mv", "f", bucket / "f", *QUICK)

    assert bucket.contents() == {"f": b"old"}
    assert (plugbay.folder / "f").read_bytes() == LARGE
    assert uploads_left(bucket) == []


def test_an_interrupted_upload_keeps_the_old_file_and_no_parts(plugbay, bucket, proxy, sound):
    bucket.put("f", b"old")
    (plugbay.folder / "f").write_bytes(LARGE)
    begun = threading.Event()
    proxy.answer = lambda it: (begun.set() or proxy.hang(it)) if is_part(it) else sound(it)
    command = [plugbay.executable, "fs", "cp", "f", bucket / "f"]

    with subprocess.Popen(command, cwd=plugbay.folder, env=plugbay.environment()) as running:
        assert begun.wait(HANG)
        assert len(uploads_left(bucket)) == (bucket.scheme == "s3")
        running.send_signal(signal.SIGINT)

    assert running.returncode != 0
    assert bucket.contents() == {"f": b"old"}
    assert uploads_left(bucket) == []


def test_an_upload_whose_last_reply_is_lost_succeeds(plugbay, bucket, proxy, sound):
    (plugbay.folder / "f").write_bytes(LARGE)
    proxy.answer = once(is_join, lambda it: sound(it) and None, sound)

    plugbay("fs", "cp", "f", bucket / "f", *QUICK)

    assert bucket.get("f") == LARGE


def test_a_page_from_another_server_is_not_an_empty_listing(plugbay, bucket, proxy):
    proxy.answer = lambda _: Reply(200, b"<html>Sign in</html>")

    assert "check the endpoint" in plugbay.fails("fs", "ls", bucket.uri)


def test_a_signed_request_follows_no_redirect(plugbay, bucket, proxy, serve):
    other = serve(lambda _: Reply())
    proxy.answer = lambda it: Reply(307, headers={"location": other.url + it.target})

    assert "redirect" in plugbay.fails("fs", "cat", bucket / "f")
    assert other.requests == []


@pytest.mark.parametrize("key", ["d/../f", "./f", "../other/f"])
def test_dots_in_a_key_never_lead_to_another_object(plugbay, bucket, key):
    bucket.put("f", b"kept")

    for command in [("cat",), ("rm",), ("cp", "-")]:
        plugbay.fails("fs", *command, bucket / key)

    assert bucket.contents() == {"f": b"kept"}


def test_a_tree_goes_round_whole_while_a_fifth_of_requests_fail(plugbay, bucket, proxy, sound):
    chance = random.Random(4)
    files = {f"d{n % 5}/{n}": chance.randbytes(chance.choice([0, 9, 70_000])) for n in range(60)}
    files["large"] = LARGE
    for name, content in files.items():
        (plugbay.folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (plugbay.folder / "tree" / name).write_bytes(content)
    proxy.answer = flaky = Flaky(sound, share=0.2, seed=2)
    patient = (*QUICK, "--option", "object-store.retries=12")

    plugbay("fs", "cp", "-r", "tree", bucket / "first", *patient)
    plugbay("fs", "mv", bucket / "first", bucket / "second", *patient)
    stored = {key: content for key, content in bucket.contents().items() if key[-1] != "/"}
    plugbay("fs", "mv", bucket / "second", "back", *patient)

    assert stored == {f"second/{name}": content for name, content in files.items()}
    assert {name: (plugbay.folder / "back" / name).read_bytes() for name in files} == files
    assert bucket.keys() == []
    assert set(flaky.faults) == set(Flaky.KINDS)
