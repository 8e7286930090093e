"""What the tests of publishing and of canaries share."""

import json
import shutil

from siglip_eval.checkpoints.formats.package import MANIFEST_FILE, read_manifest, write_manifest
from tests.support.hub_server import ATTRIBUTES

REPO = "lab/model"


def edit_json(path, change):
    content = json.loads(path.read_text())
    content.pop("format_checksum", None)
    change(content)
    path.write_text(json.dumps(content))


def rehash_manifest(directory):
    write_manifest(directory, read_manifest(directory / MANIFEST_FILE))


def create_other_release(package):
    """The same model with another card, and a file that `package` lacks."""
    other = shutil.copytree(package, package.with_name("other"), dirs_exist_ok=True)
    (other / "README.md").write_text("# Another release\n")
    (other / "notes.txt").write_text("Only in this release.\n")
    rehash_manifest(other)
    return other


def get_revision_files(repo, revision):
    return {name: data for name, data in repo.files(revision).items() if name != ATTRIBUTES}
