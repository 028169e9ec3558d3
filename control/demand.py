"""A model's recent load, and a forecast of its requests."""

import math

_HALF_LIVES_S = (30.0, 600.0)  # a burst, and a habit
_PEAK_HALF_LIFE_S = 15.0


class Demand:
    """Counts that fade with time."""

    def __init__(self) -> None:
        self._counts = [0.0] * len(_HALF_LIVES_S)
        self._peak = 0.0
        self._at_s = -math.inf

    def note(self, arrivals: int, requests: int, now_s: float) -> None:
        """Record new requests, and how many are open now."""
        self._counts = [count + arrivals for count in self._faded(now_s)]
        self._peak, self._at_s = max(self.peak(now_s), requests), now_s

    def peak(self, now_s: float) -> float:
        """Open requests. It follows a rise at once and a fall slowly, so that replicas do not flap."""
        return self._peak * 0.5 ** ((now_s - self._at_s) / _PEAK_HALF_LIFE_S)

    def rate(self, now_s: float) -> float:
        """Requests expected per second."""
        return max(count * math.log(2) / life for count, life in zip(self._faded(now_s), _HALF_LIVES_S, strict=True))

    def _faded(self, now_s: float) -> list[float]:
        return [n * 0.5 ** ((now_s - self._at_s) / life) for n, life in zip(self._counts, _HALF_LIVES_S, strict=True)]
