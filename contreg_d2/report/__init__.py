"""Reports on finished runs, made from the files in their folders."""

from .pages import write_comparison, write_run_report

__all__ = ["write_comparison", "write_run_report"]
