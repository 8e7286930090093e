"""Sanitizing text for a terminal."""

import logging
import re


def sanitize_text(text: str) -> str:
    """Make untrusted text safe to print in a terminal.

    Args:
        text: Any text.

    Returns:
        The text with U+FFFD for surrogates and control codes other than tab and newline.
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def get_logger(name: str) -> logging.Logger:
    """Return a module's logger, whose messages are free of control codes in every handler.

    The library adds no handler, so Python's default applies: warnings go to standard error.

    Args:
        name: The module's `__name__`.

    Returns:
        The logger.
    """
    logger = logging.getLogger(name)
    logger.addFilter(_sanitize_record)
    return logger


def _sanitize_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = sanitize_text(record.getMessage()), ()
    return True
