"""Log settings for every process of the mesh."""

import sys

import structlog


def configure_logs() -> None:
    """One quoted logfmt line per event. Tracebacks show no variables, since those may hold prompts or keys."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"]),
        ],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
        logger_factory=structlog.WriteLoggerFactory(sys.__stderr__),  # Serve diverts sys.stderr to a file
        cache_logger_on_first_use=True,
    )
