import io
import os
import zipfile

import pytest

from meshwright.spec import InputError
from meshwright_service.cluster.archive import check_archive, unpack


def archive_of(*entries, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in entries:
            archive.writestr(name, content)
    return buffer.getvalue()


def with_mode(name, mode):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = mode << 16
    return entry


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{folder}/out"])
def test_no_entry_is_written_outside_the_folder(tmp_path, name):
    code = archive_of((name.format(folder=tmp_path), "text"))
    for use in (check_archive, lambda code: unpack(code, tmp_path / "code")):
        with pytest.raises(InputError, match="not a plain path inside the folder"):
            use(code)
    assert list(tmp_path.iterdir()) == []


def test_a_link_arrives_as_an_ordinary_file_and_a_program_can_still_run(tmp_path):
    unpack(archive_of((with_mode("link", 0o120666), ".."), (with_mode("bin/tool", 0o104755), "")), tmp_path)
    assert (tmp_path / "link").read_text() == ".."
    assert os.stat(tmp_path / "bin" / "tool").st_mode == 0o100755


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"no archive", "not a sound ZIP"),
        (lambda: archive_of(("a", "text"), method=zipfile.ZIP_STORED).replace(b"text", b"next"), "Bad CRC"),
        (lambda: archive_of(("a", bytes(50 * 2**20 + 1))), "at most 10,000 files and 50 MiB"),
        (lambda: archive_of(*((str(number), "") for number in range(10_001))), "at most 10,000 files"),
        (lambda: archive_of(("a", ""), ("a/b", "")), "has 'a' twice"),
        (lambda: archive_of(("a", ""), method=zipfile.ZIP_BZIP2), "stored or deflated"),
    ],
)
def test_an_archive_that_cannot_be_unpacked_within_the_limits_is_refused(make, message):
    with pytest.raises(InputError, match=f"^code: .*{message}"):
        check_archive(make())
