"""Stored files read into typed records."""

from pathlib import Path

import pydantic

from siglip_eval.core.errors import InputError, ToolkitError, format_list
from siglip_eval.core.storage import read_json

_MAX_LISTED_ERRORS = 10


class Record(pydantic.BaseModel):
    """The base class of stored records: immutable, with finite floats."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


def read_record[RecordType: Record](
    path: Path,
    kind: str,
    schema: type[RecordType],
    advice: str,
    error_type: type[ToolkitError] = InputError,
) -> RecordType:
    """Read a file that `write_json` stored, and validate it against a schema.

    Args:
        path: The file.
        kind: The expected value of its 'format' key.
        schema: The record class.
        advice: How to fix an invalid file, for the error message.
        error_type: The exception class for a validation failure.

    Returns:
        The record.

    Raises:
        InputError: `read_json` rejects the file.
        ToolkitError: The content does not match `schema`. The class is `error_type`.
    """
    try:
        return schema.model_validate(read_json(path, kind))
    except pydantic.ValidationError as error:
        messages = [
            f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
            for details in error.errors()[:_MAX_LISTED_ERRORS]
        ]
        raise error_type(f"{path} is damaged:{format_list(messages)}{advice}") from error
