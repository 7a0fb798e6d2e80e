"""Semantic search over real embeddings, with the index resident in the daemon.

Embeds passages with all-MiniLM-L6-v2, by the Sentence Transformers project (Apache 2.0), builds an
index in each scheme, and prints its recall@10 against float32. By default the passages are the
docstrings of Python's standard library, by the Python Software Foundation (PSF License).
"""

import argparse
import ast
import functools
import sysconfig
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.numpy
import tokenizers
from numpy.typing import NDArray

import quantd

Floats = NDArray[np.float32]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS = 6, 12
K = 10
CHUNK_ROWS = 1024
# Embeddings have length 1, so no element passes 1, and that fixes NVFP4's tensor scale beforehand.
NVFP4 = {"tensor_scale": 1 / (6 * 448)}
SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "w16a16": ("w16a16", {}),
    "w8a8": ("w8a8", {}),
    "w4a16 g32 asymmetric": ("w4a16", {"group_size": 32, "symmetric": False}),
    "w4a16 g128": ("w4a16", {}),
    "w4a16 per channel": ("w4a16", {"group_size": -1}),
    "w4a8": ("w4a8", {}),
    "w4afp8": ("w4afp8", {"tensor_scale": 1 / 448}),
    "nvfp4a16": ("nvfp4a16", NVFP4),
    "nvfp4": ("nvfp4", NVFP4),
    "w4a16 2:4": ("w4a16", {"sparsity": "2:4"}),
}
QUESTIONS = ["How do I remove a folder and everything in it?", "wait for a thread to finish"]


class Encoder:
    """The model, a small BERT, in NumPy. It turns texts into vectors of length 1."""

    def __init__(self) -> None:
        fetch = functools.partial(huggingface_hub.hf_hub_download, MODEL)
        try:
            weights, vocabulary = fetch("model.safetensors"), fetch("tokenizer.json")
        except Exception as error:  # Its errors share no base class.
            raise SystemExit(f"search: {MODEL} cannot be fetched from Hugging Face") from error
        self._tensors = safetensors.numpy.load_file(weights)
        tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
        # From version 1.0, only the compiled form encodes.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def __call__(self, texts: list[str]) -> Floats:
        padded = self._tokenizer.encode_batch(texts)
        tokens = [encoding.ids[: sum(encoding.attention_mask)] for encoding in padded]
        lengths = np.array([len(ids) for ids in tokens])
        vectors = np.empty((len(texts), len(self._tensors["pooler.dense.bias"])), np.float32)
        for length in set(lengths):  # Texts of one length need no padding.
            (rows,) = np.nonzero(lengths == length)
            for batch in np.array_split(rows, -(-len(rows) // 64)):
                vectors[batch] = self._run(np.array([tokens[row] for row in batch])).mean(axis=1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def _run(self, ids: NDArray[Any]) -> Any:
        def linear(x: Any, name: str) -> Any:
            y = x.reshape(-1, x.shape[-1]) @ self._tensors[f"{name}.weight"].T
            return y.reshape(*ids.shape, -1) + self._tensors[f"{name}.bias"]

        def norm(x: Any, name: str) -> Any:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
            return x * self._tensors[f"{name}.weight"] + self._tensors[f"{name}.bias"]

        def table(kind: str) -> Any:
            return self._tensors[f"embeddings.{kind}_embeddings.weight"]

        x = table("word")[ids] + table("position")[: ids.shape[1]] + table("token_type")[0]
        x = norm(x, "embeddings.LayerNorm")
        for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
            q, k, v = (
                linear(x, f"{layer}.attention.self.{part}")
                .reshape(*ids.shape, HEADS, -1)
                .swapaxes(1, 2)
                for part in ("query", "key", "value")
            )
            scores = q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = (shares @ v / shares.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(x.shape)
            x = x + linear(mixed, f"{layer}.attention.output.dense")
            x = norm(x, f"{layer}.attention.output.LayerNorm")
            h = linear(x, f"{layer}.intermediate.dense")
            h *= 0.5 + 0.5 * np.tanh(h * (0.7978846 + 0.0356774 * h * h))  # GELU
            x = norm(x + linear(h, f"{layer}.output.dense"), f"{layer}.output.LayerNorm")
        return x


def docstrings() -> Iterator[str]:
    """Yields the first paragraph of each docstring in the standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
    for package in sorted(path for path in library.iterdir() if path.name not in skipped):
        for file in sorted(package.glob("*.py")) if package.is_dir() else [package]:
            if file.suffix != ".py":
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(file.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    yield " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())


def read_passages(file: Path | None, most: int) -> list[str]:
    """Returns distinct passages, shuffled."""
    lines = file.read_text(errors="replace").splitlines() if file else docstrings()
    passages = sorted({line.strip() for line in lines if len(line.split()) >= 3})
    np.random.default_rng(0).shuffle(passages)
    return passages[:most]


def build_index(client: quantd.Client, vectors: Floats, label: str) -> quantd.Weight:
    """One chunk is in memory at a time, so the vectors could as well come from files."""
    scheme, options = SCHEMES[label]
    starts = range(0, len(vectors), CHUNK_ROWS)
    chunks = (vectors[start : start + CHUNK_ROWS].astype(np.float16) for start in starts)
    return client.put_rows(chunks, scheme, **options)


def show_recall(client: quantd.Client, vectors: Floats, queries: Floats) -> None:
    exact = np.argsort(-(queries @ vectors.T), kind="stable")[:, :K]

    def recall(found: NDArray[Any]) -> float:
        return float((found[:, :, None] == exact[:, None, :]).any(axis=1).mean())

    print(f"{'scheme':22}{'bytes a row':>12}{'recall@10':>11}{'within 40':>11}")
    print(f"{'float32':22}{vectors[0].nbytes:12}{1:11.3f}{1:11.3f}")
    for label in SCHEMES:
        index = build_index(client, vectors, label)
        _, found = client.gemm(queries.astype(np.float16), index, top_k=4 * K, out_dtype="float32")
        client.delete(index)
        size = index.size_bytes / len(vectors)
        print(f"{label:22}{size:12.0f}{recall(found[:, :K]):11.3f}{recall(found):11.3f}")
    print("\nThe last column is the recall of a caller who ranks the best 40 again in float32.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS, help="what to search for")
    parser.add_argument("--texts", type=Path, help="a file with a passage on each line")
    parser.add_argument("--most", type=int, default=5000, help="passages to use (%(default)s)")
    parser.add_argument("--server", help="a daemon's address; by default a private one is started")
    arguments = parser.parse_args()

    encode, passages = Encoder(), read_passages(arguments.texts, max(arguments.most, 0))
    if len(passages) < 100:
        raise SystemExit(f"search: there are {len(passages)} passages; give at least 100")
    print(f"Embedding {len(passages)} passages with {MODEL}", flush=True)
    vectors = encode(passages)
    # A tenth are kept out of the index, to serve as queries.
    held = min(len(passages) // 10, 1000)
    queries, vectors, passages = vectors[:held], vectors[held:], passages[held:]
    print(f"{held} of them search the other {len(vectors)}.\n")

    with quantd.connect(arguments.server) if arguments.server else quantd.local() as client:
        show_recall(client, vectors, queries)
        index = build_index(client, vectors, "w4a16 g128")
        for question, query in zip(arguments.questions, encode(arguments.questions), strict=True):
            start = time.perf_counter()
            scores, rows = client.gemm(query.astype(np.float16), index, top_k=3)
            print(f"\n{question}  ({(time.perf_counter() - start) * 1e3:.1f} ms in w4a16)")
            for score, row in zip(scores, rows, strict=True):
                print(f"  {score:.2f}  {passages[row][:90]!r}")
        client.delete(index)


if __name__ == "__main__":
    try:
        main()
    except (quantd.Error, OSError) as error:
        raise SystemExit(f"search: {error}") from None
