"""`AsyncLLM`. The reference is `LLM`."""

import argparse
import asyncio
import contextlib

import pytest
from safetensors.numpy import load_file

from jaxspec import LLM, AsyncEngineArgs, AsyncLLM, EngineArgs, RequestOutputKind, SamplingParams
from tests.engine.harness import SIZES, generate, is_idle, mixed_jobs, stalled_after, tokens_of

LONG = SamplingParams(max_tokens=40, ignore_eos=True)
OPTIONS = {"n": 2, "seed": 1, "max_tokens": 20, "logprobs": 1, "prompt_logprobs": 0}


@pytest.fixture
def engine(tiny_model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_model, **SIZES))
    yield engine
    engine.shutdown()


async def collect(outputs):
    return [output async for output in outputs]


def test_requests_at_once_get_the_tokens_that_they_get_alone(engine, alone):
    async def run():
        streams = (engine.generate(job.prompt, job.params, f"id {i}") for i, job in enumerate(mixed_jobs()))
        return [outputs[-1] for outputs in await asyncio.gather(*map(collect, streams))]

    outputs = asyncio.run(run())
    assert tokens_of(outputs) == alone(mixed_jobs())
    assert [output.request_id for output in outputs] == [f"id {i}" for i in range(len(outputs))]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_offline_one(engine, make_llm, kind):
    async def run():
        stream = engine.generate("abc", SamplingParams(**OPTIONS, output_kind=kind), "id")
        if kind is RequestOutputKind.FINAL_ONLY:
            return await collect(stream)
        with stalled_after(engine, 1):  # So there are at least two outputs.
            first = await anext(stream)
        return [first, *await collect(stream)]

    outputs, (expected,) = asyncio.run(run()), make_llm().generate("abc", SamplingParams(**OPTIONS))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (len(outputs) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
    outputs = outputs if kind is RequestOutputKind.DELTA else outputs[-1:]
    assert [list(at or ()) for at in outputs[0].prompt_logprobs] == [list(at or ()) for at in expected.prompt_logprobs]
    for sample in expected.outputs:
        pieces = [piece for output in outputs for piece in output.outputs if piece.index == sample.index]
        assert "".join(piece.text for piece in pieces) == sample.text
        assert [token for piece in pieces for token in piece.token_ids] == sample.token_ids
        assert sum(len(piece.logprobs) for piece in pieces) == len(sample.token_ids)
        assert pieces[-1].cumulative_logprob == pytest.approx(sample.cumulative_logprob)


@pytest.mark.parametrize("how", ["abort", "close", "cancel"])
def test_a_request_that_is_given_up_frees_its_pages_and_its_id(engine, how):
    async def run():
        with stalled_after(engine, 1):
            stream = engine.generate("abc", LONG, "id")
            await anext(stream)
            with pytest.raises(ValueError, match="has not finished"):
                await anext(engine.generate("abc", LONG, "id"))
            if how == "abort":
                await engine.abort(["unknown", "id"])
                assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"
            elif how == "close":
                await stream.aclose()
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(collect(stream), 0.01)
            assert engine._frontend.engine.call(lambda: not engine._frontend.engine.loop.open_requests).result()
        assert is_idle(engine)
        return await collect(engine.generate("abc", LONG, "id"))

    assert len(asyncio.run(run())[-1].outputs[0].token_ids) == 40


def test_an_abort_is_not_lost_while_the_prompt_is_being_prepared(engine):
    async def run():
        with stalled_after(engine, 1):
            reading = asyncio.create_task(collect(engine.generate("abc", LONG, "id")))
            await asyncio.sleep(0)
            await engine.abort("id")
            return await reading

    assert asyncio.run(run())[-1].outputs[0].finish_reason == "abort"


def test_a_trainer_can_await_sleep_and_an_update(engine, make_llm, tiny_draft):
    job = mixed_jobs()[1]

    async def run():
        await engine.sleep(level=2)
        assert await engine.is_sleeping()
        with pytest.raises(ValueError, match="asleep"):
            await collect(engine.generate(job.prompt, job.params, "id"))
        await engine.update_weights(load_file(tiny_draft / "model.safetensors"))
        await engine.wake_up()
        assert await engine.reset_prefix_cache()
        return await collect(engine.generate(job.prompt, job.params, "id"))

    assert tokens_of(asyncio.run(run())[-1:]) == tokens_of(generate(make_llm(model=tiny_draft), [job]))


def test_shutdown_fails_the_open_requests_and_the_health_check(engine):
    async def run():
        await engine.check_health()
        with stalled_after(engine, 1):
            stream = engine.generate("abc", LONG, "id")
            await anext(stream)
            engine.shutdown()
        for call in (lambda: collect(stream), engine.check_health):
            with pytest.raises(ValueError, match="closed"):
                await call()

    asyncio.run(run())


def test_a_scripts_flags_become_the_engines_options(tiny_model):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.add_argument("--own-flag")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    flags += [f"--model={tiny_model}", "--no-enable-prefix-caching", '--speculative-config={"method": "ngram"}']
    arguments = EngineArgs.from_cli_args(parser.parse_args([*flags, "--own-flag=1", "--enforce-eager"]))
    expected = LLM(tiny_model, enable_prefix_caching=False, speculative_config={"method": "ngram"}, **SIZES)
    for llm in (LLM.from_engine_args(arguments), LLM(**vars(arguments))):
        assert llm._frontend.config == expected._frontend.config
    with pytest.raises(ValueError, match="enable_lora"):
        EngineArgs(model="m", enable_lora=True)
