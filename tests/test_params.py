import json
import pickle
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd import DisaggregatedParams, HandoverError, Logprobs, UnknownVersion
from epd.protocol.handles import InlineHandle, NixlHandle, Piece, ShmHandle
from epd.protocol.handover import EncodedItem, KvHandle, KvLayout

NIXL = NixlHandle("P0", (Piece("P0-1", "DRAM", 0, ((2**47, 4096),)),), 2**47 + 8, 2**52)
SHM = ShmHandle("host:1:2:0", "epd-" + "0" * 32, 4096, 64, 128)
PARTS = NIXL, SHM, InlineHandle(b"\xff\0")
PARAMS = DisaggregatedParams(
    request_type="generation_only",
    multimodal_hashes=("a", "a"),
    ec_items={"a": EncodedItem(PARTS, (4, 4, 4), (1, 1, 1), 8, "float32", "model")},
    mrope_position_ids=((0, 1), (0, 1), (0, 2)),
    mrope_position_deltas=-3,
    ctx_request_id="r/1",
    kv_handle=KvHandle(9, "digest", KvLayout(3, 30, 16, 64, "bfloat16", "model"), 1, {"kv": NIXL}),
    first_gen_tokens=(5,),
    first_gen_log_probs=(Logprobs(-0.5, ((5, -0.5), (7, -1.25))),),
    agents={"P0": bytes(range(256))},
)


def changed(path, value):
    document = node = json.loads(PARAMS.to_json())
    for step in path[:-1]:
        node = node[step]
    node[path[-1]] = value
    return json.dumps(document)


def paths(node, above=()):
    steps = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [p for step in steps for p in [(*above, step), *paths(node[step], (*above, step))]]


def test_params_survive_json():
    assert DisaggregatedParams.from_json(PARAMS.to_json()) == PARAMS


def test_version_1_as_it_was_stored_still_opens():
    stored = Path(__file__).with_name("params_version_1.json").read_text()
    assert DisaggregatedParams.from_json(stored) == PARAMS


@pytest.mark.parametrize(
    "text",
    ['{"version": 99, "ec_items": 5}', changed(("kv_handle", "regions", "kv", "version"), 99)],
)
def test_an_unknown_version_is_named(text):
    with pytest.raises(UnknownVersion, match="version 99") as caught:
        DisaggregatedParams.from_json(text)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("field", ["mrope_position_ids", "mrope_position_deltas"])
def test_mrope_data_comes_both_or_neither(field):
    with pytest.raises(HandoverError, match="both or neither"):
        replace(PARAMS, **{field: None})
    with pytest.raises(HandoverError, match="both or neither"):
        DisaggregatedParams.from_json(changed([field], None))


def test_an_unknown_request_type_is_named():
    with pytest.raises(HandoverError, match="context_only"):
        replace(PARAMS, request_type="prefill")


@settings(max_examples=300)
@given(
    path=st.sampled_from(paths(json.loads(PARAMS.to_json()))),
    value=st.sampled_from([None, -1, 2**53, 1.5, "", "shm", "!", [], [[]], {}, True]),
)
def test_damaged_params_are_read_as_they_stand_or_refused(path, value):
    with suppress(HandoverError):
        params = DisaggregatedParams.from_json(changed(path, value))
        assert DisaggregatedParams.from_json(params.to_json()) == params
        for handle in params.ec_items["a"].parts if params.ec_items else ():
            assert 0 <= handle.nbytes < 2**53
