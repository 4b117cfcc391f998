"""What the commands tell a new user."""

import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from epd.cli.greeting import greeting
from epd.cli.main import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example_that_can_be_pasted(command):
    text = CliRunner().invoke(app, [*command.split(), "--help"], terminal_width=50).output
    example = text.partition("Example: epd ")[2].partition("\n\n")[0]
    assert "\n" not in example
    name, *arguments = shlex.split(example)
    assert command in ("", name)
    COMMANDS[name].make_context(name, arguments)


def test_the_request_to_paste_says_where_it_takes_the_key_from():
    assert "EPD_API_KEY" in greeting("http://host", keyed=True).partition("curl")[0]
    assert "EPD_API_KEY" not in greeting("http://host", keyed=False)
