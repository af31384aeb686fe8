"""Compares the time and memory of reading a table with those of pandas.

    python scripts/benchmarks/reading.py [--megabytes 23 230]

Each file is read in a separate process. Memory is the increase in peak resident size, as a multiple of the file's size.
"""

import argparse
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_header, print_row, time_call

from lightning_ensemble.data.sources import Table

ROWS_PER_CHUNK = 5000


def make_measurement_chunk(generator: np.random.Generator, start_index: int) -> pd.DataFrame:
    return pd.DataFrame(generator.normal(size=(ROWS_PER_CHUNK, 20)).round(3)).add_prefix("x")


def make_mixed_chunk(generator: np.random.Generator, start_index: int) -> pd.DataFrame:
    rows = np.arange(start_index, start_index + ROWS_PER_CHUNK)
    columns = {
        "patient_id": [f"P{row // 3}" for row in rows],
        "seen": pd.to_datetime(1.7e9 + generator.integers(10**7, size=len(rows)), unit="s"),
        "city": generator.choice(["Oslo", "Lima", "São Paulo"], len(rows)),
        "price": [f"${value:,.2f}" for value in generator.uniform(0, 5000, len(rows))],
    }
    return pd.concat([pd.DataFrame(columns), make_measurement_chunk(generator, start_index).iloc[:, :6]], axis=1)


def make_digit_chunk(generator: np.random.Generator, start_index: int) -> pd.DataFrame:
    return pd.DataFrame(generator.integers(10, size=(ROWS_PER_CHUNK, 200))).add_prefix("x")


CHUNK_FACTORIES = {"measurements": make_measurement_chunk, "mixed": make_mixed_chunk, "digits": make_digit_chunk}


def write_table(path: Path, make_chunk: Callable[[np.random.Generator, int], pd.DataFrame], min_bytes: int) -> None:
    generator, start_index = np.random.default_rng(0), 0
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < min_bytes:
            chunk = make_chunk(generator, start_index).assign(label=generator.choice(["no", "yes"], ROWS_PER_CHUNK))
            chunk.to_csv(file, header=start_index == 0, index=False)
            start_index += ROWS_PER_CHUNK


def measure_read(path: Path, use_pandas: bool) -> tuple[float, float]:
    """Return the seconds to read `path`, and the increase in peak memory as a multiple of its size."""
    initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds, _ = time_call(lambda: pd.read_csv(path) if use_pandas else Table(str(path)).setup("fit"))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) * 1024 / path.stat().st_size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[23, 230])
    print_header("Table", "MB", "Seconds", "Memory", "pandas: seconds", "Memory")
    for megabytes in parser.parse_args().megabytes:
        for kind, make_chunk in CHUNK_FACTORIES.items():
            with tempfile.TemporaryDirectory() as directory:
                write_table(path := Path(directory, "table.csv"), make_chunk, megabytes * 10**6)
                cells = []
                for use_pandas in (False, True):
                    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                        seconds, memory = executor.submit(measure_read, path, use_pandas).result()
                    cells += [f"{seconds:.1f}", f"{memory:.1f}x"]
                print_row([kind, megabytes, *cells])
