"""A thinking model through the Python API and the commands."""

import asyncio

import pytest
from typer.testing import CliRunner

import epd
from epd.cli.main import app
from tests.support.batches import rows_in
from tests.support.dialects import speaker_of
from tests.support.local import deploy_locally, serve_locally
from tests.support.pictures import ask, noise

pytestmark = pytest.mark.slow

YES = epd.SamplingParams(temperature=0, structured_outputs={"choice": ["yes"]})


@pytest.fixture(scope="module")
def speaker(models):
    speaker = speaker_of(models, "qwen3_5")
    with speaker.saying(speaker.thinks("Hm.") + "So."):
        yield speaker


def test_results_and_streams_have_the_reasoning_apart(start, speaker):
    async def streamed():
        return [delta async for delta in llm.chat_stream("Hi")]

    llm = start(speaker, "1EPD")
    result, deltas = llm.chat("Hi"), asyncio.run(streamed())
    assert (result.reasoning, result.text) == ("Hm.", "So.")
    assert "".join(delta.reasoning or "" for delta in deltas) == "Hm."
    off = llm.chat({"messages": ask("Hi"), "chat_template_kwargs": {"enable_thinking": False}}, YES)
    assert (off.reasoning, off.text) == (None, "yes")
    with pytest.raises(epd.RequestError, match="goes with messages"):
        llm.generate({"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": False}})


def test_stages_driven_by_hand_agree_on_where_the_thought_ends(start, speaker):
    context = start(speaker, "1EP").chat(ask(noise(), "?"), YES, request_type="context_only")
    result = start(speaker, "1D").generate(context, YES)
    assert (result.reasoning, result.text) == ("Hm.", "yes")


def test_run_prints_the_thought_apart_from_the_answer(speaker, monkeypatch):
    monkeypatch.setattr("epd.cluster.deployment.deploy", deploy_locally)
    monkeypatch.setattr("epd.cli.signals.stop_on_signals", lambda: None)
    command = ["run", str(speaker.folder), "--prompt", "?", "--topology", "1EPD"]
    command += ["--dtype", "float32"]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert (result.stdout, result.stderr.endswith("Hm.\n")) == ("So.\n", True)
    off = CliRunner().invoke(app, [*command, "--reasoning-effort", "none"])
    assert off.stdout.startswith("Hm.")


def test_a_batch_of_files_can_switch_thinking_off(speaker, tmp_path, monkeypatch):
    monkeypatch.setattr("epd.cli.signals.stop_on_signals", lambda: None)
    (tmp_path / "a.png").write_bytes(noise())
    with serve_locally(speaker.folder, "1EPD") as server:
        for effort, reasoning in [("high", "Hm."), ("none", None)]:
            output = tmp_path / f"{effort}.jsonl"
            flags = f"--input {tmp_path} --output {output} --prompt ? --url {server.url}"
            CliRunner().invoke(app, f"batch {flags} --reasoning-effort {effort}")
            [row] = rows_in(output)
            assert row["response"]["body"]["choices"][0]["message"]["reasoning"] == reasoning
