"""Launch flags are written in `launch/`, and offered to users beside the other reports."""

from perfmodel.launch import launch_flags

__all__ = ["launch_flags"]
