"""Published class lists and class orders, by name."""

import json
from pathlib import Path

_PROTOCOLS = json.loads(Path(__file__).with_suffix(".json").read_bytes())

# "ImageNet-100" means different classes in different papers. Each list holds WordNet ids in label order.
CLASS_LISTS: dict[str, list[str]] = _PROTOCOLS["classes"]
# Labels in the order in which they are learnt.
ORDERS: dict[str, list[int]] = _PROTOCOLS["orders"]
