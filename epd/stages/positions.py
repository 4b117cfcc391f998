"""Check that the MRoPE data which a stage was handed suits its model."""

from epd.errors import HandoverError
from epd.layers.stack import DecoderConfig
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.prompt import Prompt


def check_positions(params: DisaggregatedParams, prompt: Prompt, model: DecoderConfig) -> None:
    if params.mrope_position_ids is None and model.uses_mrope and prompt.items:
        raise HandoverError(
            "This model needs mrope_position_ids and mrope_position_deltas for a prompt with "
            "images or video, and the params have neither."
        )
    if params.mrope_position_ids is not None and not model.uses_mrope:
        raise HandoverError("The params have MRoPE positions, which this model does not use.")
