import random
import sys
import traceback
from pathlib import Path

import pytest

from siglip_eval.core.errors import ToolkitError
from tests.fuzz.mutations import damaged
from tests.limits.capped import spare_memory
from tests.support.seeded import EFFORT


@pytest.fixture
def fuzz(tmp_path, monkeypatch):
    """Damages each named file in turn. `use` must then succeed, or refuse as a command would."""
    if sys.platform != "linux":
        pytest.skip("the cap on memory is Linux's")
    monkeypatch.chdir(tmp_path)

    def run(use, *names, rounds):
        use()
        faults, refused = {}, 0
        with spare_memory():
            for name in names:
                rng, sound = random.Random(name), Path(name).read_bytes()
                for _ in range(rounds * EFFORT):
                    data, change = damaged(name, sound, rng)
                    Path(name).write_bytes(data)
                    try:
                        use()
                    except (ToolkitError, OSError):
                        refused += 1
                    except (KeyboardInterrupt, SystemExit):
                        raise
                    except BaseException as error:  # A panic in Rust is no Exception.
                        ours = [
                            f"{Path(each.filename).name}:{each.lineno}"
                            for each in traceback.extract_tb(error.__traceback__)
                            if "siglip_" in each.filename
                        ]
                        place = f"{type(error).__name__} at {ours[-1:]}"
                        faults.setdefault(place, f"{place}: {error!s:.120}; {name}: {change}")
                Path(name).write_bytes(sound)
        if faults:
            pytest.fail("\n".join(faults.values()), pytrace=False)
        assert refused, "no damage reached the code"

    return run
