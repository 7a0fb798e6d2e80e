"""Tiny model folders, and quantctl as a shell runs it."""

import json
import os
import subprocess

import ml_dtypes
import numpy as np
import safetensors

DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "U32": np.uint32,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "BOOL": np.bool_,
}
INDEX = "model.safetensors.index.json"


def run(*words, status=0, **variables):
    """Returns stdout, or stderr if a failure is expected."""
    environment = {key: value for key, value in os.environ.items() if key != "QUANTD_SERVER"}
    done = subprocess.run(
        words,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def save(tensors, path, metadata=None):
    """As safetensors.numpy.save_file, which lacks the types of ml_dtypes."""
    names = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(tensor.tobytes())
    return path


def load(path):
    """The tensors of a file, or of all shards of a folder."""
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for file in (sorted(path.glob("*.safetensors")) if path.is_dir() else [path])
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


def contents(tensors):
    """What makes two sets of tensors equal."""
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in tensors.items()}


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def layer_of(tensors, layer):
    """A layer's tensors but its bias, under the names that a layout gives them."""
    parts = {name.rpartition(".")[2]: t for name, t in tensors.items() if parent(name) == layer}
    parts.pop("bias", None)
    return parts


def parent(name):
    return name.rpartition(".")[0]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def write_model(folder, tensors, shards=1, **config):
    """Deals the tensors out in turn, so that neighbours lie in different shards."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text('{"é": 1}')
    if shards == 1:
        save(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save({name: t for name, t in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2))
    return folder


def random_tensors(rng, shapes, dtype=ml_dtypes.bfloat16):
    return {name: rng.normal(0, 0.05, shape).astype(dtype) for name, shape in shapes.items()}


def llama(rng, dtype=ml_dtypes.bfloat16, layers=2):
    shapes = {"model.embed_tokens.weight": (11, 256), "model.norm.weight": (256,)}
    for i in range(layers):
        block = {
            "self_attn.q_proj.weight": (256, 256),
            "self_attn.k_proj.weight": (128, 256),
            "self_attn.v_proj.weight": (128, 256),
            "self_attn.o_proj.weight": (256, 256),
            "self_attn.o_proj.bias": (256,),
            "mlp.gate_proj.weight": (128, 256),
            "mlp.up_proj.weight": (128, 256),
            "mlp.down_proj.weight": (256, 128),
        }
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in block.items()}
    return random_tensors(rng, shapes | {"lm_head.weight": (16, 256)}, dtype)


def linear_layers(tensors):
    return [parent(name) for name in tensors if name.endswith("_proj.weight")]


def write_statistics(path, inputs):
    """What quantd.calibrate would write for these inputs of each layer."""
    tensors = {}
    for layer, x in inputs.items():
        tensors[layer + ".hessian"] = (x.T @ x).astype("f4")
        tensors[layer + ".input_absmax"] = np.abs(x).max().astype("f4").reshape(1)
    return save(tensors, path, {"format": "quantd-stats", "version": "1"})
