"""Bulyan's selection, in n² log n steps rather than the n³ log n of running Krum anew for each pick."""

import numpy as np

from fedmeld.models.tensors import Array


def repeated_krum(distances: Array, f: int, picks: int) -> list[int]:
    """The rows that Krum picks one after another, each time among those left. Uses up `distances`."""
    count = len(distances)
    np.fill_diagonal(distances, np.inf)
    order = distances.argsort(kind="stable").astype(np.int32)
    rows, left, picked = np.arange(count), np.ones(count, bool), []
    neighbours = count - f - 2
    edge = np.full(count, neighbours - 1)  # the place, in each row's order, of its farthest counted neighbour
    scores = np.array([distances[row, order[row, :neighbours]].sum() for row in rows])
    slack = 1e-12 * scores

    def rescore(row: int) -> None:
        nearest = order[row][left[order[row]]][:neighbours]
        scores[row] = distances[row, nearest].sum()
        slack[row] = 1e-12 * scores[row]

    while True:
        # Running scores lose precision as large terms leave, so all that might be the least are summed anew.
        candidates = np.flatnonzero(left & (scores - slack <= (scores + slack)[left].min()))
        for row in candidates[slack[candidates] > 0].tolist():
            rescore(row)
        picked.append(best := int(candidates[scores[candidates].argmin()]))
        left[best] = False
        if len(picked) == picks:
            return picked
        if neighbours == 1:
            for row in np.flatnonzero(left).tolist():
                rescore(row)
            continue
        # Each row loses one neighbour: the pick if it was counted, and else its farthest.
        neighbours -= 1
        farthest = order[rows, edge]
        to_pick, to_farthest = distances[best], distances[rows, farthest]
        nearer = (to_pick < to_farthest) | ((to_pick == to_farthest) & (best < farthest))
        scores -= np.minimum(to_pick, to_farthest)
        stepping = np.flatnonzero(left & ~nearer)
        while len(stepping):
            edge[stepping] -= 1
            stepping = stepping[~left[order[stepping, edge[stepping]]]]
