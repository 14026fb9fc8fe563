"""`onward eval RUN --on DATA`: a run's own classifier on another data set, whose classes are matched by name."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..data.dataset import Listing, Reading, StoredSplit, digest
from ..data.decoding import BadImage, SourceSplit
from ..data.joining import UNKNOWN, labels_by_name
from ..data.opening import given_test_split, names_shards, unreadable_as_user_error
from ..data.scenario import open_datasets
from ..data.shards.reading import ShardSplit, list_shards
from ..data.sources.builtin import is_built_in
from ..data.sources.recognising import list_source
from ..data.splits import choose_test
from ..data.text import bullets, local_path
from ..errors import UserError
from ..evaluation.evaluator import Result, percent
from ..runtime.busy_cores import sharing_busy_cores
from ..runtime.files import require_writable, typed_path
from ..runtime.progress import log, progress_bar, show_messages
from ..storage.evaluations import add_evaluation
from ..storage.final_state import learned_hashes, refuse_learned
from .scoring import Scoring, best_first


def evaluate_on(
    run: str | Path,
    data: str | Path,
    reading: Reading = Reading(),  # noqa: B008 (it is frozen)
    task: int | None = None,
    code_digest: str | None = None,
    out: str | Path | None = None,
) -> Result:
    """Score the test split of `data` or, if it has none, all its images that the run has not trained on.

    The result is also added to `evaluation.json`, in `out` or the run's folder.
    """
    show_messages()
    scoring = Scoring(run, task, code_digest)
    folder = typed_path(out) if out else scoring.folder.path
    require_writable(folder)
    with unreadable_as_user_error():
        listing = list_data(data, reading)
        known = match_classes(listing.class_names, scoring.class_names, data)
        offered = [listing.test] if listing.test and given_test_split(listing) else unseen(listing, scoring, data)
    splits = [split.take(np.flatnonzero(known[split.labels] != UNKNOWN)) for split in offered]
    if not (splits := [split for split in splits if len(split)]):
        raise UserError(f"{data} has no test images of the run's classes that it has not trained on: give other data")
    for split in splits:
        refuse_learned(scoring.folder, split, np.arange(len(split)), "")
    labels = np.concatenate([known[split.labels] for split in splits])
    with sharing_busy_cores():
        found = accuracies(scoring, splits, labels, reading.bit_depth)
    found |= {
        "split": next(iter(given_test_split(listing)), None),
        "images": len(labels),
        "images_of_other_classes": sum(map(len, offered)) - len(labels),
        "fingerprint": digest(labels, *(split.all_hashes() for split in splits)),
    }
    describe(found, data, len(scoring.class_names))
    tasks: list[Result] = [{} for _ in scoring.folder.summary()["tasks"]]
    tasks[scoring.task - 1] = {"on": {str(data): found}}
    path = folder / "evaluation.json"
    _, kept = add_evaluation(path, {"tasks": tasks}, folder.resolve() == scoring.folder.path.resolve())
    log.info("Results are in %s%s", path, f". The earlier ones are kept in {kept}" if kept else "")
    return found


def list_data(data: str | Path, reading: Reading) -> Listing:
    """Not a `Dataset`, which would need training images of every class."""
    if names_shards(data) and (reading.class_level or reading.bit_depth):
        raise UserError(f"--class-level and --bit-depth cannot change the shards in {data}: leave them out")
    listing: Listing = list_shards(local_path(data)) if names_shards(data) else list_source(data, reading)
    if reading.test_split is not None:
        choose_test(given_test_split(listing), reading.test_split)
    return listing


def match_classes(theirs: Sequence[str], ours: Sequence[str], data: str | Path) -> np.ndarray:
    labels = labels_by_name(theirs, ours)
    if (labels == UNKNOWN).all():
        raise UserError(
            f"{data} has no class of the run's: its own have names such as {', '.join(map(repr, theirs[:3]))}, and the "
            f"run's such as {', '.join(map(repr, ours[:3]))}. Rename them, or give a manifest with the run's names."
        )
    return labels


def unseen(listing: Listing, scoring: Scoring, data: str | Path) -> list[StoredSplit]:
    """Data without a test split of its own may well be, or hold, what the run was trained on."""
    splits = [split for split in (listing.train, listing.test) if split]
    trained = learned_hashes(scoring.folder)
    if not any(is_built_in(root) and root != str(data) for root in scoring.recipe.data.roots):  # no download for this
        try:
            trained = np.concatenate([trained, *training_hashes(scoring)])
        except UserError as error:
            if not len(trained):
                log.warning("Not checked for copies of the run's training images, which cannot be opened: %s", error)
    fresh = [split.take(np.flatnonzero(~np.isin(split.all_hashes(), trained))) for split in splits]
    if copies := sum(map(len, splits)) - sum(map(len, fresh)):
        log.info("Leaving out %s image(s) of the run's training split.", f"{copies:,}")
    return fresh


def training_hashes(scoring: Scoring) -> Iterator[np.ndarray]:
    """Of the run's training images, and of the files that its shards were made from."""
    for dataset in open_datasets(scoring.recipe, optional_training=scoring.class_names):
        train, source = dataset.train, dataset.provenance.get("source", {})
        yield train.hashes(np.arange(len(train)))
        if isinstance(train, ShardSplit) and local_path(source["root"]).exists():
            names = {train.name(sample) for sample in range(len(train))}
            files = list_source(source["root"], Reading(source.get("class_level"))).train
            yield files.hashes(np.flatnonzero([files.name(sample) in names for sample in range(len(files))]))


def accuracies(scoring: Scoring, splits: list[StoredSplit], labels: np.ndarray, bit_depth: int | None) -> Result:
    shared, bad = np.unique(labels), []
    places, among_shared = np.zeros(len(labels), np.int64), np.zeros(len(labels), bool)
    images = (
        image
        for split in splits
        for image in (scoring.decoded(split, bit_depth) if isinstance(split, SourceSplit) else out_of_shards(split))
    )
    for sample, scores in enumerate(scoring.scores(images)):
        if isinstance(scores, BadImage):
            bad.append(scores)
        else:
            places[sample] = np.argmax(best_first(scores) == labels[sample])
            among_shared[sample] = shared[scores[shared].argmax()] == labels[sample]
    if bad:
        raise UserError(f"{len(bad)} of the images cannot be read. Repair or remove them:{bullets(bad)}")
    by_class = ((scoring.class_names[label], places[labels == label] == 0) for label in shared)
    return {
        "accuracy_of": scoring.classifier_name,
        "accuracy": percent(places == 0),
        "top5": percent(places < 5),
        "among_shared_classes": percent(among_shared),
        "classes": [{"name": name, "images": len(right), "accuracy": percent(right)} for name, right in by_class],
    }


def out_of_shards(split: StoredSplit) -> Iterator[np.ndarray]:
    with progress_bar("classifying", len(split), delay_s=2) as progress:
        for sample, size in enumerate(split.measure(np.arange(len(split)))):
            pixels = np.empty((*size, 3), np.uint8)
            split.read(np.array([sample]), np.zeros(1, np.int64), pixels.reshape(-1))
            progress.update()
            yield pixels


def describe(found: Result, data: str | Path, classes: int) -> None:
    split, shared = f"the {found['split']} split of " if found["split"] else "", len(found["classes"])
    if others := found["images_of_other_classes"]:
        log.info("Leaving out %s image(s) of classes that the run has not learned.", f"{others:,}")
    log.info(
        f"On {split}{data}, {found['images']:,} images of {shared} of the run's {classes} classes: "
        f"{found['accuracy_of']} {found['accuracy']:.2f}%, top-5 {found['top5']:.2f}%"
        + f", among the shared classes {found['among_shared_classes']:.2f}%"
        * (shared < classes)
    )
