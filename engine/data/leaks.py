"""One data set's test images among another's training images."""

from collections.abc import Mapping

from ..errors import UserError
from .dataset import Dataset, StoredSplit
from .holdout import TOLERATED_COPIES, copied_from_training


def refuse_leaks_between(trained: Mapping[str, Dataset], only_tested: Mapping[str, Dataset]) -> None:
    """Each is keyed by its root. A data set's own two splits were compared when it was opened."""
    for tested_root, tested in {**only_tested, **trained}.items():
        for root, dataset in trained.items():
            if root != tested_root and isinstance(dataset.train, StoredSplit) and isinstance(tested.test, StoredSplit):
                copied = copied_from_training(dataset.train, tested.test)
                if copied.mean() > TOLERATED_COPIES:
                    raise UserError(
                        f"{copied.sum():,} of the {len(copied):,} test images of {tested_root} are copies of training "
                        f"images of {root}: take them out, or set data.allow_test_copies=true if that is meant"
                    )
