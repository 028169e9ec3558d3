"""A gateway's choice among a model's replicas: a cached prefix first, then low load."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from xxhash import xxh3_64_intdigest

_STRIDE_TOKENS = 32
_MOST_PREFIXES = 100_000
_TOKENS_PER_REQUEST = 32  # how many cached tokens are worth joining one more open request
_MOST_EXTRA_REQUESTS = 8  # or a prompt that everyone shares would send them all to one worker


class Affinity:
    """Remembers which worker each prefix was last sent to. If the worker has since dropped it, it computes it again."""

    def __init__(self) -> None:
        self._workers: OrderedDict[int, str] = OrderedDict()

    def choose(self, scope: str, tokens: Sequence[int], loads: Mapping[str, int]) -> str:
        """Pick among workers, given their open requests. Prefixes match only within a `scope`."""
        key, keys, cached = xxh3_64_intdigest(scope.encode()), [], dict.fromkeys(loads, 0)
        data, stride = array("i", tokens).tobytes(), 4 * _STRIDE_TOKENS
        for end in range(stride, len(data) + 1, stride):
            keys.append(key := xxh3_64_intdigest(data[end - stride : end], key))
            if (worker := self._workers.get(key)) in cached:
                cached[worker] = end // 4
        credit = {worker: min(count / _TOKENS_PER_REQUEST, _MOST_EXTRA_REQUESTS) for worker, count in cached.items()}
        best = min(loads, key=lambda worker: (loads[worker] - credit[worker], -cached[worker]))
        for key in keys:
            self._workers[key] = best
            self._workers.move_to_end(key)
        while len(self._workers) > _MOST_PREFIXES:
            self._workers.popitem(last=False)
        return best
