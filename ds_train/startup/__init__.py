"""Takes a new process to a trainer that is ready to run. Every way of training takes the same three steps:

1. `process.start_process` takes a device and joins the process group.
2. A `job.Job` is made: by `from_recipe.py` for the command, or from a caller's own objects in `api.py` and `legacy.py`.
3. `sequence.open_trainer` checks the job, plans its batches, resumes it if it can, and starts the engine.
"""
