"""`plugbay check` outlives any plugin, and reports in text, JSON and JUnit."""

import os
import shutil
import signal
import subprocess
import time
from xml.etree import ElementTree

import pytest

from command import HANG, built
from store_double import check, failures

READS = "filesystem/store/read"
PAST_THE_END = f"{READS}/past-the-end"
TWO_CASES = ("--case", f"{READS}/whole-file", "--case", f"{READS}/at-the-end")


def statuses(report):
    return {case["name"]: case["status"] for case in report["cases"]}


def test_a_crash_fails_its_cases_and_the_rest_still_run(plugbay, store):
    report = check(plugbay, store("crashes-past-the-end"), "--case", READS)

    assert "while calling read of 10 bytes at 1001" in failures(report)[PAST_THE_END]["happened"]
    assert statuses(report)[f"{READS}/at-the-end"] == "passed"
    assert report["cases"][-1]["status"] == "passed"


def test_a_hang_fails_its_case_and_the_rest_still_run(plugbay, store):
    later = f"{READS}/empty-file"
    cases = ("--case", PAST_THE_END, "--case", later)

    report = check(plugbay, store("hangs-past-the-end"), *cases, "--timeout", 5, "--jobs", 1)

    assert statuses(report) == {PAST_THE_END: "failed", later: "passed"}
    assert "hung: it was stopped after 5 s" in failures(report)[PAST_THE_END]["happened"]


@pytest.mark.parametrize(
    ("fault", "words"), [("crashes-at-load", "crashed (SIGSEGV)"), ("hangs-at-load", "hung")]
)
def test_trouble_at_load_is_a_named_failure(plugbay, store, fault, words):
    report = check(plugbay, store(fault), "--timeout", 3)

    assert statuses(report) == {"plugin/load": "failed"}
    assert f"while loading the plugin, the process {words}" in report["cases"][0]["happened"]


@pytest.mark.parametrize(
    ("fault", "words"), [("crashes-at-exit", "crashed (SIGABRT)"), ("hangs-at-exit", "hung")]
)
def test_trouble_at_exit_is_one_failure_and_the_cases_still_count(plugbay, store, fault, words):
    report = check(plugbay, store(fault), "--case", "plugin", *TWO_CASES, "--timeout", 5)

    assert list(failures(report)) == ["plugin/exit"]
    assert f"while exiting, the process {words}" in failures(report)["plugin/exit"]["happened"]
    assert report["passed"] == 3


def test_what_a_plugin_prints_changes_nothing(plugbay, store):
    report = check(plugbay, store("prints"), *TWO_CASES)

    assert list(statuses(report).values()) == ["passed", "passed"]


def test_a_plugin_that_offers_nothing_does_not_pass(plugbay, store, tmp_path):
    done = plugbay.attempt("check", store("registers-nothing"), "--junit", "report.xml")

    assert done.returncode == 1
    assert "nothing could be checked" in done.stdout
    assert len(ElementTree.parse(tmp_path / "report.xml").findall(".//failure")) == 1


def test_a_missing_file_is_a_failure_to_load(plugbay):
    assert "nowhere.so" in failures(check(plugbay, "nowhere.so"))["plugin/load"]["happened"]


def test_the_text_gives_each_failure_and_the_counts(plugbay, store):
    done = plugbay.attempt("check", store("error-at-the-end"), *TWO_CASES)

    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (1, "")
    assert lines[0] == f"FAILED {READS}/at-the-end"
    assert lines[1] == '  expected: read of 10 bytes at 1000 of "sample-1000" succeeds'
    assert lines[2].startswith("  happened: it failed with OUT_OF_RANGE")
    assert lines[3].startswith("  rerun:    ")
    assert lines[-1].startswith("store 1.0: 1 passed, 1 failed in ")


def test_junit_is_well_formed_whatever_the_plugin_prints(plugbay, store, tmp_path):
    arguments = (*TWO_CASES, "--option", "store.token=hunter2", "--junit", "report.xml")

    check(plugbay, store("error-at-the-end"), *arguments)

    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert [suite.get(key) for key in ("name", "tests", "failures")] == ["store", "2", "1"]
    found = {case.get("name"): case.find("failure") for case in suite}
    assert found[f"{READS}/whole-file"] is None
    assert "signing in with (secret) <\\u{1}>" in found[f"{READS}/at-the-end"].text


def test_the_rerun_command_repeats_that_one_failure_and_holds_no_secret(plugbay, store, tmp_path):
    library = shutil.copy(store("error-at-the-end"), tmp_path / "it's $HOME *\n\udcff.so")
    arguments = ("--root", "store://b/a b;c", "--seed", 7, "--option", "store.token=hunter2")
    arguments += ("--option", "store.without=0 `x`")

    report = check(plugbay, library, *TWO_CASES, *arguments)

    assert "hunter2" not in str(report)
    [failure] = failures(report).values()
    assert "--seed 7" in failure["rerun"]
    assert "store.without='0 `x`'" in failure["rerun"]
    again = subprocess.run(
        ["bash", "-c", failure["rerun"]],
        env={**os.environ, "STORE_TOKEN": "hunter2"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=HANG,
        check=False,
    )
    assert again.returncode == 1
    assert f"expected: {failure['expected']}" in again.stdout
    assert "store://b/a b;c/" in again.stdout
    assert "0 passed, 1 failed" in again.stdout


def test_no_option_is_shown_when_the_plugin_cannot_say_which_are_secret(plugbay, store):
    report = check(plugbay, store("crashes-at-load"), "--option", "store.token=hunter2")

    assert "--option store.token=" in report["cases"][0]["rerun"]
    assert "hunter2" not in str(report)


def test_a_password_in_the_root_is_not_shown(plugbay, store):
    report = check(plugbay, store(), "--root", "https://me:hunter2@localhost/d")

    assert '--root "${ROOT:?}"' in failures(report)["filesystem/set-up"]["rerun"]
    assert "hunter2" not in str(report)


def test_a_seed_repeats_its_operations_and_another_does_not(plugbay, store):
    def history(seed):
        case = "filesystem/store/model/one-directory"
        report = check(plugbay, store("loses-middling-renames"), "--case", case, "--seed", seed)
        return failures(report)[case]["happened"].split("\n", 1)[1]

    assert history(1) == history(1) != history(2)


def test_an_unknown_case_is_refused(plugbay, store):
    assert "no case is named" in plugbay.fails("check", store(), "--case", f"{READS}/at-the")


@pytest.mark.parametrize("arguments", [("--timeout", "0"), ("--timeout", "nan"), ("--expect", ".")])
def test_arguments_that_make_no_sense_are_a_usage_error(plugbay, store, arguments):
    assert plugbay.attempt("check", store(), *arguments).returncode == 2


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_an_interrupted_check_cleans_up(plugbay, tmp_path, name):
    command = [plugbay.executable, "check", built("libplugbay_plugin_posix.so"), "--root", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as running:
        while running.poll() is None and not any(tmp_path.glob("*/*")):
            time.sleep(0.01)
        running.send_signal(signal.Signals[name])
        _, errors = running.communicate(timeout=HANG)

    assert (running.returncode, errors) == (1, b"plugbay: cancelled\n")
    assert list(tmp_path.iterdir()) == []
