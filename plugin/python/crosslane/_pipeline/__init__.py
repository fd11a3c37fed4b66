"""The Python front of the pipeline. The runner, the schedules and recompute are C++."""
