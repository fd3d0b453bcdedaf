import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdebug.loaders.io.json_array import ItemTooLongError, JsonArrayStream, UnclosedArrayError


def stream_of(text, block, max_item_length=10**6):
    blocks = (text[start : start + block] for start in range(1, len(text), block))
    decode_item = json.JSONDecoder().raw_decode
    return JsonArrayStream(
        "", blocks, decode_batch=json.loads, decode_item=decode_item, max_item_length=max_item_length
    )


@given(
    st.lists(st.sampled_from(["},{", "]", '"', "\\", "😊", float("-inf"), None, [{}, {}]]), max_size=12),
    st.integers(1, 99),
    st.sampled_from([None, 2]),
)
def test_the_items_are_the_same_wherever_the_blocks_end(values, block, indent):
    items = [{"a": value} for value in values]
    stream = stream_of(json.dumps(items, indent=indent) + ', "after": [{}, {}]}', block)
    assert [item for batch in stream for item in batch] == items
    assert stream.pending.startswith("]")


@pytest.mark.parametrize(
    ("rest", "error"),
    [
        ('{"a": 2', UnclosedArrayError),
        ('{"a": "' + "x" * 99, ItemTooLongError),
        ('{"a": 2..5}, {"a": 3}]', json.JSONDecodeError),
    ],
)
def test_the_items_before_a_defect_are_given(rest, error):
    items = []
    with pytest.raises(error):
        items.extend(item for batch in stream_of('[{"a": 1}, ' + rest, 40, 50) for item in batch)
    assert items == [{"a": 1}]
