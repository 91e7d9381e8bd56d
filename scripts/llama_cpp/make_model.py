"""Download SmolLM2-135M-Instruct and write it as GGUF to the given path."""

import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.request import urlopen

import gguf
import numpy as np
from numpy.typing import NDArray

SOURCE = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main"
SHA256 = {
    "config.json": "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
    "tokenizer.json": "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
    "model.safetensors": "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
}


def download(name: str) -> bytes:
    try:
        with urlopen(f"{SOURCE}/{name}", timeout=120) as response:
            data: bytes = response.read()
    except OSError as error:
        sys.exit(f"cannot download {SOURCE}/{name}: {error}")
    if hashlib.sha256(data).hexdigest() != SHA256[name]:
        sys.exit(f"{SOURCE}/{name} does not have the pinned SHA-256")
    return data


def tensors(safetensors: bytes) -> Iterator[tuple[str, NDArray[np.float32]]]:
    body = 8 + int.from_bytes(safetensors[:8], "little")
    for name, entry in json.loads(safetensors[8:body]).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            # A bfloat16 is the top half of a float32, which is fast even without AVX.
            halves = np.frombuffer(safetensors[body + start : body + end], "<u2")
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


target = Path(sys.argv[1])
partial = target.with_suffix(".partial")
config = json.loads(download("config.json"))
tokenizer = json.loads(download("tokenizer.json"))

writer = gguf.GGUFWriter(partial, "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

vocabulary = tokenizer["model"]["vocab"]
tokens = sorted(vocabulary, key=vocabulary.get)
special = {token["content"] for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types(
    [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
)
writer.add_token_merges(tokenizer["model"]["merges"])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])

names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
head = config["hidden_size"] // config["num_attention_heads"]
for name, weights in tensors(download("model.safetensors")):
    if "q_proj" in name or "k_proj" in name:
        # These weights rotate row i of a head with row i + head/2; llama.cpp rotates neighbours.
        order = [row for i in range(head // 2) for row in (i, i + head // 2)]
        weights = weights[[first + row for first in range(0, len(weights), head) for row in order]]
    writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", weights)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
partial.replace(target)
