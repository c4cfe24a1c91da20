"""Schedule a workload: streams, contention, pipelines and timelines. It knows no task."""
