"""The job behind `jaxspec batch`. Start at `job.py`; `docs/batch.md` is the manual."""
