"""The same examples on every run. SIGLIP_TEST_EFFORT multiplies their number."""

import os

from hypothesis import HealthCheck, settings

EFFORT = int(os.environ.get("SIGLIP_TEST_EFFORT", "1"))


def create_hypothesis_settings(count):
    return settings(
        max_examples=count * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
