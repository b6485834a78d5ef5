"""The TorchRec checks as a share of input_dist, at 26 features x batch 4096 x 20 ids."""

import time
from functools import partial
from statistics import median

import torch
import torchrec
from harness import on_ranks, show, switch

from pghardening.core.guards import Invocation
from pghardening.patches.torchrec import kjt_keys, kjt_lengths, kjt_unique_indices
from pghardening.testbed.toy_recsys import sharded

FEATURES, BATCH, IDS, ROWS = 26, 4096, 20, 10_000


def share(dedup, is_stock_deduped, rank):
    """The checks are timed by themselves, in turn with stock: end to end, they are lost in input_dist's noise.

    Dedup here is a CPU model, which is slow and flatters the check, so input_dist is also timed without it.
    """
    switch("on")
    tables = {f"table{number}": [f"feature{number}"] for number in range(FEATURES)}
    plain, module = (sharded(tables, rows=ROWS, dedup=each).module for each in (is_stock_deduped, dedup))
    keys, values = [name for (name,) in tables.values()], torch.randint(ROWS, (FEATURES * BATCH * IDS,))
    lengths = torch.full((FEATURES * BATCH,), IDS, dtype=torch.int32)
    batch = partial(torchrec.KeyedJaggedTensor, keys=keys, values=values, lengths=lengths)
    module.input_dist(module.create_context(), batch()).wait().wait()
    switch("off")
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
            list(kjt_unique_indices.check_ids(invocation) or ())
        else:
            kjt_lengths.check_lengths(invocation)
            kjt_keys.check_keys(invocation)
        checks.append(time.perf_counter() - start)
    return median(stock), median(checks)


if __name__ == "__main__":
    for label, dedup, is_stock_deduped, limit in [
        ("ids, with dedup", True, True, 10),
        ("ids, without dedup", True, False, 10),
        ("keys and lengths", False, False, 3),
    ]:
        stock, checks = on_ranks(partial(share, dedup, is_stock_deduped))[0]
        title = f"{label}: {checks * 1e3:.1f} ms, of input_dist's {stock * 1e3:.0f} ms"
        show(title, 100 * checks / stock, limit, unit="%")
