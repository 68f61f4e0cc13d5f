"""Whatever takes a source takes an address."""

import pytest

from mock_store import BUCKET
from support import assert_close, our_logits, reference_logits


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_model_in_a_bucket_gives_the_logits_of_transformers(
    store, llama, llama_reference, scheme
):
    store.push("run", llama)
    logits = our_logits(None, f"{scheme}://{BUCKET}/run")
    assert_close(logits, reference_logits(llama_reference))
