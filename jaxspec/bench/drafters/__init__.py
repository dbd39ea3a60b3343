"""The `jaxspec bench drafters` command, whose manual is `docs/choosing-a-drafter.md`.

`candidates` lists the settings, `passes` runs the prompts with each, and `acceptance` and `summary` make rows of the
results. `tables`, `answer_view` and `plot` show them.
"""
