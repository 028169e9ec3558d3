"""Progress bars for models that are being downloaded and converted."""

from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn, TransferSpeedColumn


class ModelProgress:
    """Fed with the models of /admin/status. Where there is no terminal, it prints a line for each tenth."""

    def __init__(self, console: Console) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
        self._bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._console = console
        self._tasks: dict[str, TaskID] = {}
        self._printed: dict[str, tuple[str, int]] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bars.stop()

    def update(self, models: list[dict[str, Any]]) -> None:
        """Show the present state."""
        for model in models:
            name = model["name"]
            if model["state"] != "preparing":
                if name in self._tasks:
                    self._bars.remove_task(self._tasks.pop(name))
                continue
            progress = model["progress"] or {"stage": "preparing", "done_bytes": 0, "total_bytes": 0}
            stage, done, total = progress["stage"], progress["done_bytes"], progress["total_bytes"]
            if stage == "convert":
                stage = "converting" if model["source"].startswith("/") else "downloading"
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task(name, total=None)
            self._bars.update(self._tasks[name], description=f"{name}: {stage}", completed=done, total=total or None)
            if total and not self._console.is_terminal and self._printed.get(name) != (stage, 10 * done // total):
                self._printed[name] = stage, 10 * done // total
                self._console.print(
                    f"{name}: {stage}, {done / 1e6:.0f} of {total / 1e6:.0f} MB ({done / total:.0%})", markup=False
                )
