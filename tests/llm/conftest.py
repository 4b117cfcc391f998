from contextlib import ExitStack

import pytest

import epd
from tests.support.local import SETTINGS, deploy_locally


@pytest.fixture(scope="module")
def start():
    """Makes `LLM`s and encoders whose workers are in this process."""

    def start(model, topology, **settings):
        kind = epd.MultimodalEncoder if topology == "1E" else epd.LLM
        return stack.enter_context(kind(model.folder, topology=topology, **SETTINGS | settings))

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr("epd.llm.session.deploy", deploy_locally)
        yield start
