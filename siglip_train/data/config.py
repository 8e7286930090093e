"""The `data` section of a training config."""

from typing import Annotated, Any

import pydantic

from siglip_eval.core.config import Config, RelativePath
from siglip_eval.data.poolfile import FileOrList, TextRecipeName, ZeroShotConfig
from siglip_eval.data.source import DataSource

_BOOL_ADAPTER = pydantic.TypeAdapter(bool)
_Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
_Probability = Annotated[float, pydantic.Field(ge=0, le=1)]


class TrainingSource(DataSource):
    """A data source with its training settings."""

    name: Annotated[str, pydantic.Field(pattern=r"^[\w.-]{1,100}$")] | None = None
    """The name in records. Default: its directory and split."""
    weight: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = None
    """Its relative share of each batch. Default: its number of images."""
    templates: FileOrList = None
    classes: FileOrList = None
    dataset: str | None = None
    """These three turn labels into captions, as under a pool's `zero_shot`."""
    hard_negatives: RelativePath | None = None
    """The table that `siglip-train mine` wrote for this data."""
    negatives_per_image: pydantic.PositiveInt = 1
    shuffle_shards: pydantic.PositiveInt = 8
    """How many WebDataset shards are open at once and shuffled together."""
    text_recipe: TextRecipeName | None = pydantic.Field(default=None, exclude=True)
    """That of the pool.yaml which this source names. It configures the model, not the data."""

    @property
    def zero_shot(self) -> ZeroShotConfig:
        """Return the settings that convert labels to captions."""
        return ZeroShotConfig(templates=self.templates, classes=self.classes, dataset=self.dataset)


class AugmentConfig(Config):
    """The defaults only crop: a flip or a change of colour can make a caption false."""

    min_crop_area: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.8
    max_stretch: Annotated[float, pydantic.Field(ge=1, le=4)] = 1.15
    """The crop's aspect ratio is within this factor of the image's."""
    flip: bool = False
    quarter_turns: bool = False
    brightness: _Fraction = 0.0
    contrast: _Fraction = 0.0
    saturation: _Fraction = 0.0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _parse_flag(cls, value: Any) -> Any:
        return _parse_augment_flag(value)


class CorruptionConfig(Config):
    """The probability of each kind of noise, sampled whenever a pair enters a batch."""

    image: _Probability = 0.0
    text: _Probability = 0.0
    alignment: _Probability = 0.0
    repeats: _Fraction = 0.0


def _parse_augment_flag(value: Any) -> Any:
    """True stands for the defaults and false for no augmentation."""
    if not isinstance(value, str | bool):
        return value
    try:
        return {} if _BOOL_ADAPTER.validate_python(value) else None
    except pydantic.ValidationError:
        raise ValueError("give true, false, or indented settings such as 'flip: true'") from None


Augment = Annotated[AugmentConfig | None, pydantic.BeforeValidator(_parse_augment_flag)]
"""The type of an `augment` key."""
