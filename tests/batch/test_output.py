import io
import tracemalloc

import pytest

from epd.batch.entries import Entry, Outcome
from epd.batch.output import open_output
from epd.errors import ConfigError
from tests.support.batches import rows_in


def entries(names, terms=b""):
    return (Entry(name, name, Outcome(200, "id", {"text": f"é{name}"}), terms) for name in names)


def finish(path, entries):
    with open_output(path) as output:
        for entry in filter(None, output.without_row(entries)):
            output.write(entry, entry.work)


def test_an_output_cut_at_any_byte_is_completed_to_the_same_file(tmp_path):
    finish(path := tmp_path / "out", entries("ab"))
    whole = path.read_bytes()
    assert [row["custom_id"] for row in rows_in(path)] == ["a", "b"]
    for cut in [*(whole[:size] for size in range(len(whole) + 1)), whole[:9] + bytes(50)]:
        path.write_bytes(cut)
        finish(path, entries("ab"))
        assert path.read_bytes() == whole


def test_a_row_that_was_removed_is_done_again_in_any_order(tmp_path):
    finish(path := tmp_path / "out", entries("abc"))
    first, _, last = path.read_bytes().splitlines()
    path.write_bytes(b"\xef\xbb\xbf" + first + b"\r\n\r\n" + last)  # as an editor leaves it
    with open_output(path) as output:
        todo = filter(None, output.without_row(entries("dcba")))
        assert [entry.name for entry in todo] == ["d", "b"]


@pytest.mark.parametrize("data", [b"notes", b"notes\n", b'{"custom_id": "a", "body": {}}'])
def test_another_file_is_left_as_it_is(tmp_path, data):
    (path := tmp_path / "out").write_bytes(data)
    with pytest.raises(ConfigError, match="line 1, is not a row"):
        finish(path, entries("a"))
    assert path.read_bytes() == data


def test_rows_for_another_prompt_are_not_taken_as_done(tmp_path):
    finish(path := tmp_path / "out", entries("a", b"Describe it."))
    with pytest.raises(ConfigError, match="'a' from another prompt"):
        finish(path, entries("a", b"Count the cats."))


def test_two_runs_cannot_share_an_output(tmp_path):
    with open_output(path := tmp_path / "out"), pytest.raises(ConfigError, match="Another"):
        finish(path, entries("a"))


def test_a_disk_that_is_full_for_a_while_tears_no_row(tmp_path):
    class Disk(io.FileIO):
        room = 30

        def write(self, data):
            if not self.room:
                raise OSError(28, "No space left on device")
            self.room -= (taken := super().write(data[: self.room]))
            return taken

    first, second = entries("ab")
    with open_output(path := tmp_path / "out") as output, Disk(path, "a") as disk:
        output._file = disk
        with pytest.raises(ConfigError, match="cannot be written: No space"):
            output.write(first, first.work)
        disk.room = 1000
        output.write(second, second.work)
    assert [row["custom_id"] for row in rows_in(path)] == ["a", "b"]


def test_what_is_done_is_not_kept_in_memory(tmp_path):
    def peak(count):
        tracemalloc.start()
        try:
            for _ in range(2):  # the second reads it back
                finish(tmp_path / str(count), entries(map(str, range(count))))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) + 40_000 > peak(2000)
