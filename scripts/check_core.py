"""Fail if depute-core could do I/O, await, or read a clock."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ALLOWED = {"base64", "bytes", "jsonschema", "serde", "serde_json", "strsim"}
RUNTIME_OR_IO = re.compile(
    r"(tokio|async-|futures|smol|mio|socket2|hyper|reqwest|ureq|curl|rustls|native-tls|rustix"
    r"|rusqlite|sqlx|postgres|jiff|chrono).*|time|rand"
)
IMPURE_CODE = re.compile(
    r"\bstd::(\{[^}]*\b)?(io|fs|net|env|process|thread)\b|\b(SystemTime|Instant|async fn)\b"
    r"|\.await\b|\be?println!"
)


def dependencies(*options: str) -> set[str]:
    command = ["cargo", "tree", "--locked", "-p", "depute-core", "-e", "normal", "--prefix", "none"]
    tree = subprocess.check_output([*command, *options], cwd=ROOT, text=True)
    return {line.split()[0] for line in tree.splitlines()} - {"depute-core"}


faults = [f"depends directly on {name}" for name in dependencies("--depth", "1") - ALLOWED]
faults += [f"depends on {name}" for name in dependencies() if RUNTIME_OR_IO.fullmatch(name)]
for path in (ROOT / "crates/depute-core/src").rglob("*.rs"):
    if found := IMPURE_CODE.search(path.read_text(encoding="utf-8")):
        faults.append(f"uses `{found[0]}` in {path.relative_to(ROOT)}")
if faults:
    sys.exit("\n".join(f"depute-core {fault}" for fault in faults))
print("depute-core depends on no runtime or I/O crate")
