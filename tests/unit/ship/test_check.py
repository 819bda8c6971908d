from types import SimpleNamespace

import pytest

from gensweep.engines.base import Decoding, Setup
from gensweep.measure.batches import Batch
from gensweep.ship.standalone.backends import Completion
from gensweep.ship.standalone.check import CheckSet, compare_outputs
from server_fixtures import MODEL

TOKENS = list(range(10, 40))


@pytest.mark.parametrize(
    ("speculation", "outputs", "is_reproduced"),
    [
        (None, [TOKENS, TOKENS], True),
        (None, [TOKENS, [*TOKENS[:-1], 5]], False),
        (None, [TOKENS, TOKENS[:-1]], False),
        (True, [TOKENS, [*TOKENS[:20], 5]], True),
        (True, [TOKENS[:9], [*TOKENS[:9], 5, *TOKENS[10:]]], False),
        (True, [[], []], False),
    ],
)
def test_only_a_path_whose_rounding_varies_may_differ(speculation, outputs, is_reproduced):
    model = SimpleNamespace(setup=Setup(MODEL, "fp32"))
    settings = SimpleNamespace(model=model, speculation=speculation, server=None, stop=())
    check_set = CheckSet([], [], [Batch([0, 1], [], [], Decoding(30))], [[TOKENS], [TOKENS]])
    completions = [Completion("", tokens, len(tokens), []) for tokens in outputs]
    assert compare_outputs(check_set, completions, settings).is_reproduced == is_reproduced
