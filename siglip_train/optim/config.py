"""The `recipe` section of a training config."""

from typing import Annotated, Any, Literal, Self

import pydantic

from siglip_eval.core.config import Config
from siglip_eval.core.errors import suggest_value
from siglip_train.optim.presets import PRESETS, OptimizerName

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Beta = Annotated[float, pydantic.Field(ge=0, lt=1)]

_MAX_DURATION = 10**12
_MUTUALLY_EXCLUSIVE_KEYS = (("steps", "epochs"), ("weight_decay", "big_vision_weight_decay"))


class RecipeConfig(Config):
    """Optimizer and schedule settings. Unset fields take the preset's values."""

    preset: str | None = None
    optimizer: OptimizerName | None = None
    lr: Positive | None = None
    image_lr: Positive | None = None
    text_lr: Positive | None = None
    lora_lr: Positive | None = None
    weight_decay: NonNegative | None = None
    big_vision_weight_decay: Beta | None = None
    decay_pretrained: bool | None = None
    beta1: Beta | None = None
    beta2: Beta | None = None
    steps: Annotated[int, pydantic.Field(gt=0, le=_MAX_DURATION)] | None = None
    epochs: Annotated[Positive, pydantic.Field(le=_MAX_DURATION)] | None = None
    warmup: NonNegative | None = None
    batch_size: Annotated[int, pydantic.Field(ge=2, le=10_000_000)] | None = None
    clip: NonNegative | None = None
    scale: Positive | None = None
    bias: pydantic.FiniteFloat | Literal["prior", "none"] | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_preset_name(cls, value: Any) -> Any:
        return {"preset": value} if isinstance(value, str) else value

    @pydantic.field_validator("preset")
    @classmethod
    def _validate_preset(cls, name: str | None) -> str | None:
        if name is None:
            return None
        normalized = name.lower().replace("_", "-")
        if normalized not in PRESETS:
            raise ValueError(f"no such preset. {suggest_value(normalized, PRESETS).rstrip('.')}")
        return normalized

    @pydantic.field_validator("optimizer", mode="before")
    @classmethod
    def _lowercase_optimizer(cls, name: Any) -> Any:
        return name.lower() if isinstance(name, str) else name

    @pydantic.field_validator("warmup")
    @classmethod
    def _validate_warmup(cls, warmup: float | None) -> float | None:
        if warmup is not None and warmup > 1 and not warmup.is_integer():
            raise ValueError("give a whole number of steps, or a fraction of the steps below 1")
        return warmup

    @pydantic.field_validator("clip", mode="before")
    @classmethod
    def _parse_clip(cls, clip: Any) -> Any:
        return 0 if str(clip).lower() in ("off", "false", "no") else clip

    @pydantic.field_validator("bias", mode="wrap")
    @classmethod
    def _parse_bias(cls, bias: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        if str(bias).lower().replace(" ", "") in ("-ln(n-1)", "-log(n-1)"):
            return "prior"
        try:
            return validate(bias.lower() if isinstance(bias, str) else bias)
        except pydantic.ValidationError:
            raise ValueError("give a number, or 'prior' for -ln(n-1), or 'none'") from None

    @pydantic.model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        for first, second in _MUTUALLY_EXCLUSIVE_KEYS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"'{first}' and '{second}' set the same thing. Keep one of them")
        return self
