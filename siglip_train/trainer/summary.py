"""What the terminal shows when a run pauses or ends."""

from siglip_eval.core.storage import read_json
from siglip_eval.report.comparison import print_comparison
from siglip_eval.report.console import print_text
from siglip_eval.report.run import print_run
from siglip_eval.results import comparison
from siglip_eval.results.run import load_run
from siglip_train.trainer.train import Training


def print_training(training: Training) -> None:
    """Print a run's final scores and output paths.

    Args:
        training: The completed or paused run.
    """
    if scores := training.scores:
        if (scores / comparison.RESULT_FILE).exists():
            print_comparison(read_json(scores / comparison.RESULT_FILE, "comparison"))
            print_text(f"\nComparison: {scores / comparison.REPORT_FILE}")
        else:
            print_run(load_run(scores / "final"))
    print_text(f"Curves: {training.folder / 'curves.html'}")
    if training.final:
        print_text(f"Model: {training.final}")
    else:
        print_text(f"Saved at step {training.step:,}. The same command continues.")
