"""The `jaxspec batch` command. `docs/batch.md` is its manual, and `job.py` runs these stages in order.

1. `source`, `formats`, `json_rows` and `table_rows` read the input into rows.
2. `tasks` turns each row into a request, using `request`, one of the two dialects and `jaxspec.protocol`.
3. `answering` runs the requests in this process, or `cluster` runs them on Ray workers.
4. `journal` writes the results, and `resume` records which job they belong to.
"""
