"""With activation order, the inputs of a group are scattered. Sorting makes each group a run."""

from dataclasses import replace

import torch

from epd.errors import ModelError
from epd.kernels.quantized import Quantized
from epd.layers.weights import Weights
from epd.models.quantization.words import transpose_nibbles


def sort_by_group(weight: Quantized, module: Weights, name: str) -> Quantized:
    """`name`, if the module has it, holds the group of each of `weight`'s columns."""
    if name not in module:
        return weight
    groups = module.read_as(["int32", "int64"], name, weight.inputs).long()
    runs = torch.arange(weight.inputs) // weight.group_size
    if torch.equal(groups, runs) or (groups == -1).all():  # compressed-tensors' mark for no order
        return weight
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], runs):
        raise ModelError(
            f"{module.source}: {module.prefix}{name} does not put {weight.group_size} inputs in "
            "each group, as quantization_config's group_size implies."
        )
    # Whole rows are much faster to move than columns.
    if weight.bits == 4:
        values = transpose_nibbles(transpose_nibbles(weight.values).index_select(0, order))
    else:
        values = weight.values.T.contiguous().index_select(0, order).T.contiguous()
    return replace(weight, values=values[: len(weight)], order=order)
