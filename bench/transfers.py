"""``python -m bench.transfers``: the cluster cost model beside the bytes that workers move.

Panels go through chunk files, as they do between machines, and each worker's reads and writes are
taken from the operating system.
"""

import psutil
from distributed import Client, LocalCluster

import streamsvd as ss
from bench import graphs
from streamsvd.panels.algebra import gaussian
from streamsvd.panels.orthogonal import extend, orthonormalise
from streamsvd.runtime import cluster

BLOCKS = 3


def counters():
    io = psutil.Process().io_counters()
    return io.read_chars, io.write_chars


def moved(client, work):
    """Megabytes that all the workers read and wrote during `work`, and its result."""
    before = client.run(counters)
    result = work()
    after = client.run(counters)
    sizes = (sum(after[name][way] - before[name][way] for name in after) / 1e6 for way in (0, 1))
    return *sizes, result


def measure(client, workers):
    A = ss.open(graphs.store("G1"))
    panel, tiles = A.shape[0] * 64 / 1e6, A.nnz * 4 / 1e6
    basis = [orthonormalise(gaussian(A.shape[0], 16, A.dtype, 0))[0]]
    for _ in range(BLOCKS - 1):
        basis.append(extend(basis, A.apply(basis[-1]), 0).block)
    sent = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    *product, Y = moved(client, lambda: A.apply(basis[-1]))
    *sweeps, _ = moved(client, lambda: extend(basis, Y, 0, near=BLOCKS - 2))
    extend(basis, A.apply(basis[-1]), 0, near=BLOCKS - 2)
    now = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    answers = sum(now.values()) - sum(sent.values())
    for name, (read, written), model in [
        ("product", product, (workers * panel, panel)),
        ("orthogonalise", sweeps, ((2 * BLOCKS + 5) * panel, 2 * panel)),
    ]:
        cells = (f"{value:,.0f}" for value in (model[0], read, model[1], written))
        print(f"| {workers} | {name} | {' | '.join(cells)} |")
    print(f"tiles {tiles:.0f} MB, cached; Dask itself carried {answers / 2e3:.0f} kB a step")


if __name__ == "__main__":
    print("| workers | stage | MB read, model | measured | MB written, model | measured |")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    for count in (1, 2, 4):
        with (
            LocalCluster(n_workers=count, threads_per_worker=1, **loopback) as started,
            Client(started) as connected,
        ):
            cluster._on_this_machine[connected] = False
            measure(connected, count)
