"""Names for groups, made of what tells them apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from .groups import Group
from .runs import as_typed
from .splits import split_choice

T = TypeVar("T")

TASK_SIZES = "scenario.base", "scenario.increment"


def partition(items: Iterable[T], by: Callable[[T], Hashable]) -> list[list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[by(item)].append(item)
    return list(parts.values())


def method_name(group: Group) -> str:
    name = group.keys["method.name"].rpartition("/")[2]  # a user's file, without its folders
    return name + (" + framework" if any(k.startswith("framework.") for k in group.keys) else "")


def data_names(groups: list[Group]) -> dict[Group, str]:
    """By `data.root`. Where one path stands for different data, also by the split, and then by the fingerprint."""
    names: dict[Group, str] = {}
    for same_data in partition(groups, lambda group: (group.data, type(group.first.root))):
        names |= dict.fromkeys(same_data, min(as_typed(group.first.root) for group in same_data))
    for mark in (lambda group: split_choice(group.first)), short_fingerprint:
        for same_name in partition(groups, names.get):
            if len(set(map(mark, same_name))) > 1:
                names |= {group: f"{names[group]} ({mark(group)})" for group in same_name if mark(group)}
    return names


def short_fingerprint(group: Group) -> str:
    return "+".join(part[:6] for part in group.data.split("+"))


def varying_keys(groups: list[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.keys)
    return [key for key in keys if len({as_typed(group.keys.get(key)) for group in groups}) > 1]


def short_names(groups: list[Group]) -> dict[str, str]:
    """Each key without its section, unless another would then read the same."""
    short = {key: key.split(".", 1)[-1] for group in groups for key in group.keys}
    uses = Counter(short.values())
    return {key: name if uses[name] == 1 else key for key, name in short.items()}


def differences(groups: list[Group], keys: list[str], names: dict[str, str]) -> dict[Group, list[str]]:
    """One value of each key goes unsaid: among several keys the one that most groups have, and otherwise null."""
    words: dict[Group, list[str]] = {group: [] for group in groups}
    for key in keys:
        values = {group: as_typed(group.keys.get(key)) for group in groups}
        [(commonest, count)] = Counter(values.values()).most_common(1)
        unsaid = commonest if len(keys) > 1 and 2 * count > len(groups) else "null"
        for group, value in values.items():
            if value != unsaid:
                words[group].append(f"{names[key]}={value}")
    return words


def label_groups(groups: list[Group]) -> dict[Group, str]:
    """The method; the data and the scenario, if there are several; and the keys in which its variants differ."""
    data, names = data_names(groups), short_names(groups)
    words = {group: [method_name(group)] for group in groups}
    on_each_data = partition(groups, data.get)
    for same_data in on_each_data:
        scenario_keys = [key for key in varying_keys(same_data) if key.startswith("scenario.")]
        for group, scenario in differences(same_data, scenario_keys, names).items():
            words[group] += [f"on {data[group]}", *scenario] if len(on_each_data) > 1 else scenario
        for variants in partition(same_data, method_name):
            other_keys = [key for key in varying_keys(variants) if key not in scenario_keys]
            for group, variant in differences(variants, other_keys, names).items():
                words[group] += variant
    return {group: " ".join(words[group]) for group in groups}


def variant_names(groups: list[Group]) -> dict[Group, str]:
    """The same in every setting: the method, and the keys in which its variants differ within any one setting."""
    names, labels = short_names(groups), {}
    for variants in partition(groups, method_name):
        within = {key for same in partition(variants, lambda group: group.scenario) for key in varying_keys(same)}
        keys = [key for key in varying_keys(variants) if key in within]
        for group, words in differences(variants, keys, names).items():
            labels[group] = " ".join([method_name(group), *words])
    return labels


def setting_names(groups: list[Group]) -> dict[Group, str]:
    """As papers write them: B50 Inc10 is 50 classes and then 10 at a time, and B0 has no larger first task."""
    data, names = data_names(groups), short_names(groups)
    on_each_data, labels = partition(groups, data.get), {}
    for same_data in on_each_data:
        keys = [key for key in varying_keys(same_data) if key.startswith("scenario.") and key not in TASK_SIZES]
        for group, words in differences(same_data, keys, names).items():
            sizes = "B{} Inc{}".format(*(group.keys.get(key, 0) for key in TASK_SIZES))
            is_sequence = isinstance(group.first.root, list)
            has_name = len(on_each_data) > 1 or is_sequence
            labels[group] = " ".join([data[group]] * has_name + [sizes] * (not is_sequence) + words)
    return labels
