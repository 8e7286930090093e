"""Train SigLIP models."""

from typing import TYPE_CHECKING

from siglip_eval.core.lazy_exports import create_lazy_exports

# The public API. Each name is imported on first use, so that `--help` loads no heavy library.
if TYPE_CHECKING:
    from siglip_train.losses.api import loss_with_report as loss_with_report
    from siglip_train.losses.api import sigmoid_loss as sigmoid_loss
    from siglip_train.losses.api import softmax_loss as softmax_loss
    from siglip_train.losses.open_clip import SigLipLoss as SigLipLoss
    from siglip_train.losses.report import LossReport as LossReport
    from siglip_train.records.curves import write_curves as write_curves
    from siglip_train.study.api import Study as Study
    from siglip_train.study.api import run_study as run_study
    from siglip_train.trainer.api import train as train
    from siglip_train.trainer.train import Training as Training

__getattr__, __dir__, __all__ = create_lazy_exports(__name__, __file__)
