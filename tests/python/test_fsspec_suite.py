"""fsspec's own suite for implementations, on local files and on a bucket by both spellings."""

import pytest
from fsspec.tests import abstract

from places import Place
from plugbay.fsspec import FileSystem
from plugbay.fsspec._filesystem import class_for


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture(params=["plugbay:///", "plugbay://gs://", "gs://"])
    def target(self, request, tmp_path):
        if request.param == "plugbay:///":
            # The suite's local files are in `tmp_path` too.
            (tmp_path / "remote").mkdir()
            return FileSystem(), str(tmp_path / "remote")
        place = Place(request.getfixturevalue("gcs"))
        if request.param == "gs://":
            return class_for("gs")(**place.options, skip_instance_cache=True), place.root.name
        return FileSystem("gs", **place.options, skip_instance_cache=True), place.uri

    @pytest.fixture
    def fs(self, target):
        return target[0]

    @pytest.fixture
    def fs_path(self, target):
        return target[1]

    @pytest.fixture
    def supports_empty_directories(self, fs_path):
        return fs_path.startswith("/")


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass
