"""The TorchRec checks as a share of input_dist, at 26 features x batch 4096 x 20 ids."""

import time
from functools import partial
from statistics import median

import torch
import torchrec
from harness import flip, on_two_ranks, show, switch

from pghardening.cli.toy_recsys import sharded
from pghardening.guards import Invocation
from pghardening.patches import kjt_keys, kjt_lengths, kjt_unique_indices

FEATURES, BATCH, IDS, ROWS = 26, 4096, 20, 10_000


def share(dedup, rank):
    """The checks are timed by themselves, in turn with stock: end to end, they are lost in input_dist's noise.

    input_dist runs without dedup, whose CPU model is slow and would flatter the check.
    """
    switch("on")
    tables = {f"table{number}": [f"feature{number}"] for number in range(FEATURES)}
    plain, module = sharded(tables, rows=ROWS).module, sharded(tables, rows=ROWS, dedup=dedup).module
    keys, values = [name for (name,) in tables.values()], torch.randint(ROWS, (FEATURES * BATCH * IDS,))
    lengths = torch.full((FEATURES * BATCH,), IDS, dtype=torch.int32)
    batch = partial(torchrec.KeyedJaggedTensor, keys=keys, values=values, lengths=lengths)
    module.input_dist(module.create_context(), batch()).wait().wait()
    flip(False)
    stock, checks = [], []
    for _ in range(40):
        start = time.perf_counter()
        plain.input_dist(plain.create_context(), batch()).wait().wait()
        stock.append(time.perf_counter() - start)
        features = batch().sync()  # upstream sums the lengths too, once for both of us
        invocation = Invocation(
            None, {}, (), {"self": module, "features": features, "input_feature_splits": [features]}
        )
        start = time.perf_counter()
        if dedup:
            list(kjt_unique_indices.check_ids(invocation))
        else:
            kjt_lengths.check_lengths(invocation)
            kjt_keys.check_keys(invocation)
        checks.append(time.perf_counter() - start)
    return median(stock), median(checks)


if __name__ == "__main__":
    for label, dedup, limit in [("ids before dedup", True, 10), ("keys and lengths", False, 3)]:
        stock, checks = on_two_ranks(partial(share, dedup))[0]
        title = f"{label}: {checks * 1e3:.1f} ms, of input_dist's {stock * 1e3:.0f} ms"
        show(title, 100 * checks / stock, limit, unit="%")
