import attrs
import torch
from torch import nn

from qaplat.api import NonNegative, Optimizer, Probability, hookimpl


@attrs.frozen(kw_only=True)
class Adadelta(Optimizer):
    """Adadelta, with coupled L2 decay."""

    lr: NonNegative = 0.5
    rho: Probability = 0.9
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0

    def build(self, model: nn.Module, on_cuda: bool) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adadelta(model.parameters(), **attrs.asdict(self), foreach=on_cuda, capturable=on_cuda)]


@hookimpl
def qaplat_optimizers() -> dict[str, type]:
    return {"adadelta": Adadelta}
