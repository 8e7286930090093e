"""The lineage that a run inherits, and the one that its checkpoints carry."""

from pathlib import Path

from siglip_eval.checkpoints.files import ModelFiles
from siglip_eval.checkpoints.formats.layout import resolve_layout
from siglip_eval.checkpoints.lineage import Lineage, merge_lineages, read_lineage
from siglip_eval.core.file_hashes import hash_file
from siglip_eval.core.storage import atomic_write, hash_json
from siglip_eval.data.training_images import write_training_images
from siglip_train.data.mixture import Mixture
from siglip_train.models.config import ModelConfig


def read_inherited_lineage(model: ModelConfig, parent: Path | None = None) -> Lineage:
    """Read the lineage of every model that lends weights to a phase.

    Args:
        model: The run's `model` section, which names a checkpoint or backbones.
        parent: The checkpoint of the previous phase, which takes their place.
    """
    sources = [parent] if parent else [model.checkpoint, model.image.backbone, model.text.backbone]
    lineages = (read_lineage(resolve_layout(ModelFiles(source))) for source in sources if source)
    return merge_lineages(filter(None, lineages))


def record_training_images(mixture: Mixture, work_directory: Path) -> Lineage:
    """Write a table of training images for each source that has none yet.

    Args:
        mixture: The training data.
        work_directory: The directory of the tables.

    Returns:
        A lineage that lists the tables.
    """
    tables = {}
    for corpus in (part.corpus for part in mixture.sources):
        # The corpus's hash covers only what training sees, so not its groups.
        key = hash_json([corpus.hash, corpus.source.model_dump(mode="json", exclude={"name"})])
        if not (path := work_directory / f"images-{key[:16]}.parquet").exists():
            chunks = ([sample.image for sample in chunk] for chunk in corpus.iter_chunks())
            with atomic_write(path) as temporary_path:
                write_training_images(temporary_path, corpus.source, chunks)
        tables[hash_file(path)] = path
    return Lineage(tables)
