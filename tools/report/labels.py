"""Names for groups, made of what tells them apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from .groups import Group
from .runs import as_typed

T = TypeVar("T")


def partition(items: Iterable[T], by: Callable[[T], Hashable]) -> list[list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[by(item)].append(item)
    return list(parts.values())


def method_name(group: Group) -> str:
    name = group.keys["method.name"].rpartition("/")[2]  # a user's file, without its folders
    return name + (" + framework" if any(k.startswith("framework.") for k in group.keys) else "")


def data_names(groups: list[Group]) -> dict[Group, str]:
    """By `data.root`, and by fingerprint where one path has held different data."""
    names: dict[Group, str] = {}
    for same_data in partition(groups, lambda group: (group.data, type(group.first.root))):
        names |= dict.fromkeys(same_data, min(as_typed(group.first.root) for group in same_data))
    for same_name in partition(groups, names.get):
        if len({group.data for group in same_name}) > 1:
            names |= {g: f"{names[g]} ({'+'.join(part[:6] for part in g.data.split('+'))})" for g in same_name}
    return names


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
