"""A compiler pass that leaves a step fewer collectives to wait for.

Collectives that do not depend on each other, such as those of a student's and its teacher's BatchNorm layers, become
one. The gradients are averaged in buckets while the backward pass goes on, in place of DDP. All become functional
collectives, whose order Inductor keeps and which a CUDA graph can capture.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed._functional_collectives  # for the shapes of its operators
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node, map_arg

from .. import ranks

BUCKET_BYTES = 16 << 20

aten, functional = torch.ops.aten, torch.ops._c10d_functional
MEAN, GATHER = torch.ops.onward.all_reduce_mean.default, torch.ops.onward.all_gather_rows.default


@dataclass(frozen=True)
class OverlapCollectives(CustomGraphPass):
    world_size: int
    loss_group: str
    gradient_group: str  # another one, or BatchNorm's few numbers would queue behind a whole bucket

    @classmethod
    def of_ranks(cls) -> "OverlapCollectives":
        return cls(ranks.count(), *ranks.group_names())

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), extra=str((*astuple(self), BUCKET_BYTES)))

    def __call__(self, graph: Graph) -> None:
        for peers in bring_together(graph):
            with graph.inserting_before(peers[0]):
                merged = self.merged_means(peers) if peers[0].target is MEAN else self.merged_gathers(peers)
            for peer, result in zip(peers, merged, strict=True):
                peer.replace_all_uses_with(result)
                graph.erase_node(peer)
        if any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            self.average_gradients(graph)

    def start_mean(self, tensors: Sequence[Node], group: str) -> Node:
        shares = [call(aten.div.Tensor, tensor, self.world_size) for tensor in tensors]
        return call(functional.all_reduce.default, joined(shares), "sum", group)

    def merged_means(self, peers: Sequence[Node]) -> list[Node]:
        started = self.start_mean([peer.all_input_nodes[0] for peer in peers], self.loss_group)
        return parted(call(functional.wait_tensor.default, started), [value(peer).shape for peer in peers])

    def merged_gathers(self, peers: Sequence[Node]) -> list[Node]:
        own = joined([peer.all_input_nodes[0] for peer in peers])
        started = call(functional.all_gather_into_tensor.default, own, self.world_size, self.loss_group)
        by_rank = call(aten.reshape.default, call(functional.wait_tensor.default, started), [self.world_size, -1])
        return parted(by_rank, [value(peer).shape for peer in peers])

    def average_gradients(self, graph: Graph) -> None:
        """A backward graph returns nothing but the gradients of the trained parameters."""
        output = graph.output_node()
        returned: list[Any] = [*output.args[0]]  # type: ignore[misc]
        for slots in buckets(returned):
            gradients = [returned[slot] for slot in slots]
            # In the order of their memory, so that they come back as views in their parameters' layout.
            orders = [value(gradient).dim_order() for gradient in gradients]
            with graph.inserting_before(max(*gradients, graph.find_nodes(op="placeholder")[-1]).next):
                stored = [call(aten.permute.default, *pair) for pair in zip(gradients, orders, strict=True)]
                started = self.start_mean(stored, self.gradient_group)
            with graph.inserting_before(output):
                means = parted(call(functional.wait_tensor.default, started), [value(one).shape for one in stored])
                for slot, mean, order in zip(slots, means, orders, strict=True):
                    returned[slot] = call(aten.permute.default, mean, [order.index(axis) for axis in sorted(order)])
        output.update_arg(0, tuple(returned))


def bring_together(graph: Graph) -> list[list[Node]]:
    """Collectives of one kind that follow equally many others, and so cannot depend on each other.

    The graph is reordered so that the inputs of each such set are ready before its first member.
    """
    needs = dependencies(graph)
    depth: dict[Node, int] = {}
    sets = defaultdict(list)
    for node in graph.nodes:
        depth[node] = max((depth[other] + (other.target in (MEAN, GATHER)) for other in needs[node]), default=0)
        if node.target in (MEAN, GATHER):
            sets[depth[node], node.target, value(node).dtype].append(node)
    ordered = [sets[key] for key in sorted(sets, key=lambda key: key[0])]
    for peers in reversed(ordered):  # each move can only bring shallower ones forward
        peers.sort()
        first, moved, pending = peers[0], set(), [*peers[1:]]
        while pending:
            if (node := pending.pop()) > first and node not in moved:
                moved.add(node)
                pending += needs[node]
        for node in sorted(moved - {*peers}):
            first.prepend(node)
        for node in reversed(peers[1:]):
            first.append(node)
    return ordered


def dependencies(graph: Graph) -> dict[Node, list[Node]]:
    """Each node's inputs. Random draws also keep their order, so that they stay the same."""
    needs = {node: node.all_input_nodes for node in graph.nodes}
    drawing = [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
    for earlier, later in pairwise(drawing):
        needs[later].append(earlier)
    return needs


def buckets(gradients: Sequence[Node | None]) -> Iterator[list[int]]:
    """Positions of gradients, in the order in which they are computed."""
    bucket, size = [], 0
    for gradient, slot in sorted((node, slot) for slot, node in enumerate(gradients) if node is not None):
        bucket.append(slot)
        size += value(gradient).nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def joined(tensors: Sequence[Node]) -> Node:
    return call(aten.cat.default, [call(aten.reshape.default, tensor, [-1]) for tensor in tensors])


def parted(whole: Node, shapes: Sequence[torch.Size]) -> list[Node]:
    """Cut along the last axis into tensors of these shapes."""
    parts, start, rows = [], 0, value(whole).shape[:-1].numel()
    for shape in shapes:
        stop = start + shape.numel() // rows
        parts.append(call(aten.reshape.default, call(aten.slice.Tensor, whole, -1, start, stop), [*shape]))
        start = stop
    return parts


def value(node: Node) -> Any:
    """A tensor with the shape, type and layout of the node's result."""
    return node.meta["val"]


def call(operator: Any, first: Node | list[Node], *others: Any) -> Node:
    source = first[0] if isinstance(first, list) else first
    node = source.graph.call_function(operator, (first, *others))
    with value(source).fake_mode:
        node.meta["val"] = operator(*map_arg(node.args, value))
    return node
