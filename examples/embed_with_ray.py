"""Embeds each line of a text file with an exported encoder, in Ray Data workers on this machine. None needs PyTorch.

anyshape export sentence-transformers/all-MiniLM-L6-v2 -o minilm.anyshape
python examples/embed_with_ray.py minilm.anyshape sentences.txt embeddings/ --workers 2
"""

import argparse
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import anyshape
from anyshape.settings import thread_count


class Embedder:
    """Each worker makes one. Its program takes as many threads as Ray gave the worker CPUs."""

    def __init__(self, file):
        self.encoder = anyshape.load(file)
        print(f"a worker runs on {thread_count()} threads", flush=True)

    def __call__(self, batch):
        return {"text": batch["text"], "embedding": self.encoder.encode(batch["text"])}


@contextmanager
def local_ray(cpus):
    """A Ray that listens on the loopback interface, and contacts no other host."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        # Even with usage statistics off, Ray asks the metadata addresses of three clouds unless it finds this file.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=folder, RAY_USAGE_STATS_ENABLED="0")
        # On any system, this keeps Ray from looking for the address by which a public host would reach it.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        # With the accelerators stated, it does not look for them. A TPU would lead it to a metadata address.
        ray.init("local", num_cpus=cpus, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, _temp_dir=folder)
        try:
            yield ray
        finally:
            ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path, help="a folder for Parquet files")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    options = parser.parse_args()
    with local_ray(options.workers * options.cpus + 1) as ray:  # One more CPU reads and writes.
        lines = ray.data.read_text(str(options.text.resolve()), override_num_blocks=4 * options.workers)
        embedded = lines.map_batches(
            Embedder,
            fn_constructor_args=[options.file.resolve()],
            batch_size=32,
            num_cpus=options.cpus,
            compute=ray.data.ActorPoolStrategy(size=options.workers),
        )
        embedded.write_parquet(str(options.output.resolve()))


if __name__ == "__main__":
    main()
