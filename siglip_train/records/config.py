"""The `track` section of a training config. Without it, records stay in the run directory."""

import re
from pathlib import Path
from typing import Any, Literal

import pydantic

from siglip_eval.core.config import Config, get_base_directory
from siglip_eval.core.paths import expand_user

_TRUE_VALUES, _FALSE_VALUES = ("true", "yes", "on"), ("false", "no", "off")


class MlflowConfig(Config):
    """The MLflow tracking URI and experiment. A path as `uri` means a local SQLite store."""

    uri: str | None = None
    experiment: str = "siglip"

    @pydantic.field_validator("uri")
    @classmethod
    def _resolve_uri(cls, uri: str | None, info: pydantic.ValidationInfo) -> str | None:
        if uri is None or re.match(r"[\w+.-]{2,}:|databricks$", uri):
            return uri
        path = (get_base_directory(info) / expand_user(uri)).absolute()
        return build_sqlite_uri(path if path.suffix in (".db", ".sqlite") else path / "mlflow.db")

    @pydantic.model_validator(mode="after")
    def _reject_password(self) -> "MlflowConfig":
        if re.search(r"//[^/@]*:[^/@]*@", self.uri or ""):
            raise ValueError(
                "the uri holds a password, which would be stored with the run. Write "
                "'mlflow: true' and set MLFLOW_TRACKING_URI instead"
            )
        return self


class WandbConfig(Config):
    """The Weights & Biases project, entity and mode."""

    project: str | None = None
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None


class TrackConfig(Config):
    """The trackers, the run's name in them, and the timeout for flushing them at the end."""

    mlflow: MlflowConfig | None = None
    wandb: WandbConfig | None = None
    name: str | None = None
    wait_seconds: float = pydantic.Field(default=60.0, ge=0, allow_inf_nan=False)
    """The timeout for flushing the trackers when the command ends."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_tracker_names(cls, value: Any) -> Any:
        """Expand the shorthands `track: mlflow` and `track: [mlflow, wandb]` to mappings."""
        names = [value] if isinstance(value, str) else value
        return {str(name).lower(): True for name in names} if isinstance(names, list) else value

    @pydantic.field_validator("mlflow", "wandb", mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(value, str | bool):
            return value
        word = str(value).lower()
        if word in _TRUE_VALUES + _FALSE_VALUES:
            return {} if word in _TRUE_VALUES else None
        if info.field_name == "mlflow":
            return {"uri": value}
        return {"mode": word} if word in ("online", "offline") else {"project": value}


def build_sqlite_uri(database: Path) -> str:
    """Build the tracking URI of a local MLflow store.

    Args:
        database: The SQLite file.

    Returns:
        A sqlite:/// URI, with % and ? escaped.
    """
    return "sqlite:///" + database.as_posix().replace("%", "%25").replace("?", "%3F")
