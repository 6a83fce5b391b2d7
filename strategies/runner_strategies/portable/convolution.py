"""The short causal convolution of recurrent layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_strategies.portable.scans import scan_on_host
from runner_strategies.recurrence import Convolution, StateSlots


def _finished(sums: Tensor, conv: Convolution) -> Tensor:
    sums = sums if conv.bias is None else sums + conv.bias
    return F.silu(sums) if conv.silu else sums


def by_token(out: Tensor, x: Tensor, conv: Convolution, windows: Tensor, slots: StateSlots) -> None:
    """Slides each request's window over its tokens. It reads values on the host."""

    def step(window: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        window = torch.cat([window, x[tokens, None].float()], dim=1)
        return window[:, 1:], _finished((window * conv.weight).sum(1), conv)

    scan_on_host(out, step, windows, slots)


def at_once(out: Tensor, x: Tensor, conv: Convolution, windows: Tensor, slots: StateSlots) -> None:
    """With static shapes. Each token gathers its inputs from the old windows and from the new tokens."""
    kept, starts, owners = windows.shape[1], slots.query_starts.device, slots.owners()[:, None]
    old = slots.read(windows, slots.sources).flatten(0, 1)
    inputs, tokens = torch.cat([old.to(x.dtype), x]), torch.arange(len(x), device=x.device)
    wanted = tokens[:, None] + torch.arange(-kept, 1, device=x.device)
    in_query = wanted - starts[owners]
    rows = torch.where(in_query >= 0, len(old) + wanted, (owners + 1) * kept + in_query)
    sums = inputs[rows[:, 0]] * conv.weight[0]
    for lag in range(1, kept + 1):
        sums.addcmul_(inputs[rows[:, lag]], conv.weight[lag])
    out.copy_(_finished(sums, conv))
    if prefills := slots.prefills:  # only their last tokens have a target
        lasts = starts[prefills.start + 1 : prefills.stop + 1] - 1
        tokens = torch.cat([tokens[: slots.query_starts.on_host()[prefills.start]], lasts])
    slots.write(windows, slots.targets[tokens], inputs[rows[tokens, 1:]])
