import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec.loading.files.pickled import list_pickled_tensors
from jaxspec.loading.files.readers import list_tensors
from tests.drafters.layouts import View, pickle_of, write_torch_zip

FIXTURES = Path(__file__).parent / "fixtures"  # from tests/drafters/record_heads.py
VALUES = np.arange(24, dtype=np.float32)
WHOLE = View("Float", "0", 24, 0, (4, 6), (6, 1))

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
edits = st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 2), st.binary(max_size=3)), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pickle") / "pytorch_model.bin"


def read_all(path):
    return {tensor.name: tensor.read().copy() for tensor in list_pickled_tensors(path)}


def read_pickle(path, pickled, **options):
    return read_all(write_torch_zip(path, pickled, {"0": VALUES.tobytes()}, **options))


def edited(data, changes):
    data = bytearray(data)
    for position, removed, inserted in changes:
        data[position % len(data) : position % len(data) + removed] = inserted
    return bytes(data)


def assert_read_or_refused(path):
    try:
        for tensor in list_pickled_tensors(path):
            assert tensor.read().copy().shape == tensor.shape
    except ValueError as error:
        assert str(path) in str(error) and "\n" not in str(error)


def test_a_file_from_torch_gives_its_tensors():
    found = {tensor.name: tensor for tensor in list_pickled_tensors(FIXTURES / "pytorch_model.bin")}
    for expected in list_tensors(FIXTURES / "expected.safetensors"):
        tensor = found.pop(expected.name)
        assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
        assert tensor.read().tobytes() == expected.read().tobytes()
    assert not found


@seeded
@given(st.integers(-2, 25), st.lists(st.tuples(st.integers(1, 5), st.integers(-1, 9)), max_size=3))
def test_a_view_is_read_exactly_if_it_lies_in_its_storage(path, offset, axes):
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    indices = offset + sum(index * stride for index, stride in zip(np.indices(shape), strides, strict=True))
    pickled = pickle_of({"x": WHOLE._replace(offset=offset, shape=shape, strides=strides)})
    if min((offset, *strides)) >= 0 and np.max(indices) < 24 and np.size(indices) <= 24:
        np.testing.assert_array_equal(read_pickle(path, pickled)["x"], VALUES[indices])
    else:
        with pytest.raises(ValueError, match=r"out of range|does not fit"):
            read_pickle(path, pickled)


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (pickle_of({"x": WHOLE._replace(size=25)}), "stated size"),
        (pickle_of({"x": WHOLE._replace(kind="Long")}), "stated size"),
        (pickle_of({"x": WHOLE._replace(kind="Double")}), "torch.DoubleStorage, which is not allowed"),
        (pickle_of({"x": WHOLE._replace(key="../1")}), "no item named"),
        (pickle_of({"x": WHOLE._replace(shape=(10**6, 10**6), strides=(0, 0))}), "does not fit"),
        (pickle_of({"x": WHOLE._replace(strides=(1,))}), "other than a dictionary or a tensor"),
        (pickle.dumps({"state_dict": {}}, protocol=2), "other than tensors"),
        (b"}N" + b"\x85" * 10**5 + b"Ns.", "other than a name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pickle_is_refused(path, pickled, message):
    with pytest.raises(ValueError, match=message):
        read_pickle(path, pickled)


def test_a_compressed_file_is_not_inflated(path):
    with pytest.raises(ValueError, match="compressed"):
        read_pickle(path, pickle_of({"x": WHOLE}), compression=zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_malicious_pickle_runs_nothing(path, tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w').close()",)

    with pytest.raises(ValueError, match="not allowed"):
        read_pickle(path, pickle.dumps({"x": Payload()}, protocol))
    assert not (tmp_path / "ran").exists()


@seeded
@given(edits)
@pytest.mark.filterwarnings("ignore:.*invalid .*escape sequence")
def test_a_damaged_pickle_is_read_or_refused(path, changes):
    with zipfile.ZipFile(FIXTURES / "pytorch_model.bin") as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, edited(source.read(name), changes) if name.endswith(".pkl") else source.read(name))
    assert_read_or_refused(path)


@seeded
@given(edits)
def test_a_damaged_archive_is_read_or_refused(path, changes):
    path.write_bytes(edited((FIXTURES / "pytorch_model.bin").read_bytes(), changes))
    assert_read_or_refused(path)
