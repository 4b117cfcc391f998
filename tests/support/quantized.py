"""Random quantised matrices in every form that kernels get, with the matrices they stand for."""

import torch

from epd.kernels.quantized import Quantized

FORMS = {  # the values, the group size, whether there are zeros, whether there is an order
    "fp8-channel": ("fp8", None, False, False),
    "fp8-block": ("fp8", 128, False, False),
    "int8-channel": ("int8", None, False, False),
    "int8-group-zeros": ("int8", 64, True, False),
    "int8-ordered": ("int8", 32, True, True),
    "int4-channel": ("int4", None, False, False),
    "int4-group": ("int4", 128, False, False),
    "int4-group-zeros": ("int4", 32, True, False),
    "int4-ordered": ("int4", 32, True, True),
}


def quantized(form, outputs, inputs):
    """A `Quantized`, and its float32 twin, which is worked out without it."""
    kind, group, has_zeros, has_order = FORMS[form]
    group = min(group or inputs, inputs)
    shape, by_group = (outputs, inputs), (outputs, -(-inputs // group))
    if kind == "fp8":
        values = levels = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        spread, zeros, middle = 100, None, 0
    elif kind == "int8":
        values = levels = torch.randint(-128, 128, shape, dtype=torch.int8)
        spread, zeros, middle = 74, torch.randint(-20, 20, by_group, dtype=torch.int8), 0
    else:
        levels = torch.randint(16, shape, dtype=torch.uint8)
        even = torch.nn.functional.pad(levels, (0, inputs % 2))
        values = even[:, 0::2] + 16 * even[:, 1::2]
        spread, zeros, middle = 5, torch.randint(16, by_group, dtype=torch.uint8), 8
    scales = ((0.5 + torch.rand(by_group)) / spread / inputs**0.5).bfloat16()
    zeros, groups = zeros if has_zeros else None, torch.arange(inputs) // group
    stored = (levels.float() - (zeros[:, groups] if has_zeros else middle)) * scales[:, groups]
    order = torch.randperm(inputs) if has_order else None
    plain = torch.empty(shape)
    plain[:, order if has_order else slice(None)] = stored
    return Quantized(values, scales, inputs, group, zeros, order), plain
