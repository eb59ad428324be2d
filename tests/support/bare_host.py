"""A Python environment with the model libraries and nothing else of what Tuneyard depends on."""

import os
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tuneyard

LIBRARIES = ("torch", "transformers", "trl", "peft", "bitsandbytes", "pydantic", "pytest")
# transformers asks for these, and trains without them.
NOT_NEEDED = {"kernels", "typer"}


def bare_host(folder):
    """Its Python, and the variables to run that with. Its packages are links to ours."""
    venv.create(folder, symlinks=True)
    site, waiting, seen = Path(sysconfig.get_path("purelib", vars={"base": folder})), [*LIBRARIES], set(NOT_NEEDED)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) in seen:
            continue
        seen.add(name)
        package = distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        needed = map(Requirement, package.requires or [])
        waiting += [one.name for one in needed if not one.marker or one.marker.evaluate({"extra": ""})]
    (site / "tuneyard").symlink_to(Path(tuneyard.__file__).parent)
    ours = distribution("tuneyard")
    (site / "tuneyard-0.dist-info").mkdir()
    needs = "".join(f"Requires-Dist: {line}\n" for line in ours.requires)
    (site / "tuneyard-0.dist-info" / "METADATA").write_text(f"Name: tuneyard\nVersion: {ours.version}\n{needs}")
    return folder / "bin" / "python", {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
