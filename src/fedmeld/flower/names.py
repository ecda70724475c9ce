"""Stable names for Flower's nodes, whose ids are random numbers."""

import zlib
from collections.abc import Collection, Iterable, Sequence

from fedmeld.checkpoints.history import Record
from fedmeld.flower.protocol import NAME, PLAIN_NAME
from fedmeld.flower.replies import LONGEST_NAME, Reply
from fedmeld.strategy import Strategy


class Names:
    """A node is known by its id until it first replies, and from then on by the name that it claimed, if that is free.

    Each round's record lists the bindings that changed, so they resume together with the state that uses them.
    """

    def __init__(self, history: Iterable[Record] = ()) -> None:
        self._bound: dict[str, str] = {}
        for record in history:
            self._bound |= record.get("nodes", {})
        self._bound = {node: name for node, name in self._bound.items() if name is not None}
        self._configured: dict[str, str] = {}
        self.unsaved: dict[str, str | None] = {}

    def expect(self, strategy: Strategy) -> None:
        """Ids that the strategy mentions stay ids. So do addresses, whose CRC32 is a site's id under syft-flwr."""
        keys = [key for step in strategy.steps for key in getattr(step, "scores", ())]
        keys += [step.trusted for step in strategy.steps if hasattr(step, "trusted")]
        addresses = {str(zlib.crc32(key.encode(errors="replace"))): key for key in keys if "@" in key}
        self._configured = addresses | {key: key for key in keys if key.isdecimal()}

    def of(self, nodes: Iterable[str]) -> dict[str, str]:
        """Each node's name, all different."""
        taken, names = set(self._bound.values()), {}
        for node in dict.fromkeys(nodes):
            name = self._bound.get(node)
            if name is None:
                name = self._configured.get(node, node)
                while name in taken:
                    name += "'"
                taken.add(name)
            names[node] = name
        return names

    def heard(self, nodes: Iterable[str]) -> bool:
        return all(node in self._bound for node in nodes)

    def release(self, connected: Collection[str]) -> bool:
        """Free the names of the nodes that have left. Whether there were any."""
        gone = [node for node in self._bound if node not in connected]
        for node in gone:
            del self._bound[node]
            self.unsaved[node] = None
        return bool(gone)

    def learn(self, replies: Sequence[Reply], connected: Collection[str], labels: bool = True) -> None:
        """Bind each node that replies for the first time."""
        defaults = self.of([*connected, *(reply.node for reply in replies if reply.node)])
        taken = {*self._bound.values(), *defaults.values()}
        for reply in replies:
            if reply.node is None or reply.node in self._bound or reply.failed:
                continue
            label = reply.notes.get(NAME, reply.notes.get(PLAIN_NAME)) if labels else None
            usable = isinstance(label, str) and 0 < len(label) <= LONGEST_NAME and label.isprintable()
            name = str(label) if usable and label not in taken and reply.node not in self._configured else None
            self._bound[reply.node] = self.unsaved[reply.node] = name or defaults[reply.node]
            taken.add(self._bound[reply.node])
