"""`Predictor`, the callable for Ray Data's `map_batches`. `docs/batch.md` is the manual."""

import math
import os
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow
from ray.data.block import BlockAccessor

from jaxspec import checks
from jaxspec.batch.answering import answer_tasks
from jaxspec.batch.formats import restore_integers
from jaxspec.batch.plain_dialect import PlainDialect
from jaxspec.batch.request import Defaults, Record, row_seed, unused_name
from jaxspec.batch.source import Row
from jaxspec.batch.tasks import Task
from jaxspec.config import EngineConfig
from jaxspec.frontend import Frontend
from jaxspec.protocol.fields import SAMPLING_FIELDS
from jaxspec.sampling_params import SamplingParams

__all__ = ["Predictor"]

_ADDED_COLUMNS = ("text", "finish_reason", "error", "result")
_RESULT_FIELDS = (
    *("text", "finish_reason", "parsed_reply", "usage", "error"),
    *("choices", "token_ids", "logprobs", "prompt_logprobs"),
)


class Predictor:
    """Adds the columns `text`, `finish_reason`, `error` and `result` to rows like those of `jaxspec batch`.

    `options` are those of `LLM`. `sampling_params` is for the rows that do not set their own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        sampling_params: SamplingParams | None = None,
        chat: bool = False,
        column: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(sampling_params, SamplingParams | None):
            checks.refuse("sampling_params", "a SamplingParams", sampling_params)
        sampling = {name: getattr(sampling_params or SamplingParams(), name) for name in SAMPLING_FIELDS}
        self._dialect = PlainDialect(Defaults(sampling, chat=checks.boolean("chat", chat)), column)
        self._frontend = Frontend(EngineConfig.from_options(model=model, **options))

    def __call__(self, batch: Any) -> pyarrow.Table:
        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        tasks = [
            self._task(Row(index, _to_python(fields), is_columnar=True))
            for index, fields in enumerate(table.to_pylist())
        ]
        by_index: dict[int, Record] = {}
        answer_tasks(self._frontend, self._dialect, tasks, by_index.__setitem__)
        results = [_result(by_index[index]) for index in range(len(tasks))]

        names = table.column_names
        table = table.rename_columns([unused_name(name, names) if name in _ADDED_COLUMNS else name for name in names])
        # The type is explicit, so that a column of nulls has the same schema as in other batches.
        for name in _ADDED_COLUMNS:
            table = table.append_column(name, pyarrow.array([result.get(name) for result in results], pyarrow.string()))
        return table

    def _task(self, row: Row) -> Task:
        restore_integers(row)
        try:
            request = self._dialect.request(row)
        except ValueError as error:
            return row, str(error)
        if request.params.seed is None and (seed := self._frontend.config.seed) is not None:
            # The seed comes from the id, because a row's position depends on how Ray splits the dataset.
            if not isinstance(row_id := row.fields.get("id"), str | int):
                return row, "with a seed, each row needs a seed of its own, or a string or an integer as its id"
            request.params.seed = row_seed(seed, row_id)
        return row, request


def _result(record: Record) -> Record:
    result = {name: record[name] for name in _RESULT_FIELDS if name in record}
    return result | {"result": msgspec.json.encode(result).decode()}


def _to_python(value: Any) -> Any:
    """Returns a cell as plain Python values, without the nulls and NaNs that tables use for missing fields."""
    if isinstance(value, Mapping):
        cells = {name: _to_python(cell) for name, cell in value.items()}
        return {name: cell for name, cell in cells.items() if cell is not None}
    if isinstance(value, list | np.ndarray):
        return [_to_python(item) for item in checks.items("a cell", value, "values")]
    return None if isinstance(value, float) and math.isnan(value) else value
