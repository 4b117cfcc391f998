"""What a user can get wrong is one line, before Ray starts."""

import shutil
import socket

import pytest

from tests.support.process import run_epd

pytestmark = pytest.mark.slow


@pytest.fixture
def fails(tmp_path):
    def fails(*arguments):
        result = run_epd(*arguments, env={"RAY_TMPDIR": str(tmp_path)})
        assert (result.returncode, result.stdout) == (1, "")
        assert not (tmp_path / "ray").exists()
        [line] = result.stderr.splitlines()
        return line

    return fails


def test_an_unknown_architecture(fails, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    assert "architecture BertModel" in fails("serve", tmp_path, "--port", 0)


def test_a_missing_file(fails, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    assert "has no model.safetensors" in fails("run", folder, "--prompt", "?")


def test_a_missing_image(fails, tiny):
    assert "no.jpg: the file cannot be read" in fails(
        "run", tiny, "--prompt", "?", "--image", "no.jpg"
    )


def test_a_tensor_parallel_size_that_does_not_divide_the_heads(fails, tiny):
    assert "These sizes do: 1, 2, 4." in fails(
        "serve", tiny, "--port", 0, "--tensor-parallel-size", 3
    )


def test_a_taken_port(fails, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in fails("serve", tiny, "--port", taken.getsockname()[1])


def test_status_without_a_server(fails):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "No epd server" in fails("status", "--url", f"127.0.0.1:{unused.getsockname()[1]}")
