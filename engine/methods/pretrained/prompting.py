"""What L2P, DualPrompt and CODA-Prompt share: an image's unprompted features are the query that picks its prompts."""

import torch
from torch import Tensor

from ... import ranks
from ...models.heads import LinearHead
from ...recipe import Recipe
from ..base import Scorer
from ..task import Plan
from .base import Pretrained


class Prompting(Pretrained):
    revisits_classes = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.head = LinearHead(self.width, plan.classes)
        self.votes: bool = getattr(self.options, "vote", False)

    def prompted(self, images: Tensor, queries: Tensor) -> Tensor:
        """The features that the head reads in testing."""
        raise NotImplementedError

    def evaluated_features(self, images: Tensor) -> Tensor:
        return self.prompted(images, self.encode(images))

    def nearest_keys(self, similarities: Tensor, count: int) -> Tensor:
        """From (n, keys) to the numbers of the chosen keys, (n, count). A tied vote goes to the earlier key."""
        chosen = similarities.topk(count).indices
        if not self.votes:
            return chosen
        keys = torch.arange(similarities.shape[1], device=chosen.device)
        votes = (ranks.whole_batch(chosen)[..., None] == keys).sum((0, 1))
        return (votes * len(keys) - keys).topk(count).indices.expand_as(chosen)

    def classifiers(self) -> dict[str, Scorer]:
        """The name marks results that the vote has helped."""
        return {"batch_vote" if self.votes else "classifier": self.head}
