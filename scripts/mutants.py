"""Switches off each of the verifier's checks in turn, and requires a test to notice.

mutants.py WORK [PATTERN]      only the checks whose description has PATTERN

A copy of the checkout in WORK gets a switch around each check, and is built once. A first run of the tests shows which
checks fail in which test. Then each check is switched off, and those tests run again, quickest first, until one fails.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = ["cheats::another_", "cheats::logits_", "cheats::one_", "command::other_", "cuda::a_client_", "cuda::records_"]
TESTS += ["draws::", "replies::json_", "replies::log_", "serving::a_reply_that", "splices::", "tampering::"]
TESTS += ["templates::an_operators_", "caches::", "families::a_route_", "keys::a_key_", "weight_types::an_input_"]

# Each pattern ends where a condition begins. Every term of a condition that is joined by `&&` is a check of its own.
CONDITIONS = {
    "src/replay/experts.rs": [r"let is_\w+ ="],
    "src/replay/rounding.rs": [r"let is_\w+ ="],
    "src/verifier/audit.rs": [r"Fault::unless\((?!\s*is_)", r"let is_\w+ ="],
    "src/verifier/receipt.rs": [r"Fault::unless\((?!\s*(is_|logprobs_fit))", r"let is_\w+ =", r"\|count\| \{\s*let.*;"],
    "src/verifier/freivalds.rs": [r"let is_\w+ =", r"is_some_and\(\|found\|"],
    "src/verifier/products.rs": [r"sent\.as_mut_bytes\(\)\)\?;"],
    "src/verifier/verdict.rs": [r"if (?=share <= 1\.0)"],
    "src/wire/frames.rs": [r"let is_\w+ ="],
    "src/wire/receipt.rs": [r"require!\((?=signed|!is_empty)"],
    "src/spec/sampler.rs": [r"distinct\.sort_unstable\(\);", r"let is_allowed = .*\{"],
}
# Each call of these gives a share of a bound, and each `require_committed` compares two digests.
SHARES = (
    r"(?<![\w.])(?<!fn )(share|share_above|share_of_best|of_codes)\("
    r"|\b(step|known|recorded|replayed)\.\w*share\w*\(|\bcache\.\w+\.share_of\("
)
DIGESTS = r"self\s*\.require_committed\("

SWITCH = """
fn is_off(check: usize) -> bool {
    use std::sync::{LazyLock, Mutex};
    static OFF: LazyLock<Option<usize>> = LazyLock::new(|| std::env::var("OFF").ok()?.parse().ok());
    static SEEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let mut seen = SEEN.lock().unwrap();
    if !seen.contains(&check) {
        seen.push(check);
        println!("<fails {check}>");
    }
    *OFF == Some(check)
}
fn holds(check: usize, holds: bool) -> bool { holds || is_off(check) }
fn share(check: usize, share: f64) -> f64 { if share <= 1.0 || !is_off(check) { share } else { 0.0 } }
fn digest(check: usize, found: [u8; 32], committed: [u8; 32]) -> [u8; 32] {
    if holds(check, found == committed) { committed } else { found }
}
"""


@dataclass
class Check:
    file: str
    start: int
    end: int
    switch: str
    extra: str = ""


def outermost(source: str, start: int) -> Iterator[int]:
    """The offsets from `start` on that lie within no bracket, up to the one that closes an earlier bracket."""
    depth = 0
    for offset in range(start, len(source)):
        if depth == 0:
            yield offset
        depth += (source[offset] in "([{") - (source[offset] in ")]}")
        if depth < 0:
            return


def end_of(source: str, start: int) -> int:
    """Where an expression ends."""
    is_if = source[:start].endswith("if ")
    return next(at for at in outermost(source, start) if source[at] in ",;)}" or (is_if and source[at] == "{"))


def find_checks() -> Iterator[Check]:
    for file, patterns in CONDITIONS.items():
        source = (ROOT / file).read_text("utf-8")
        for pattern in patterns:
            starts = [match.end() for match in re.finditer(pattern, source)]
            if not starts:
                sys.exit(f"{file} has nothing like {pattern}")
            for start in starts:
                end = end_of(source, start)
                joints = [at for at in outermost(source[:end], start) if source.startswith("&&", at)]
                for first, last in zip([start] + [at + 2 for at in joints], joints + [end], strict=True):
                    yield Check(file, first, last, "holds")
    for path in sorted((ROOT / "src/replay").glob("*.rs")):
        source = path.read_text("utf-8")
        for match in re.finditer(SHARES, source):
            yield Check(str(path.relative_to(ROOT)), match.start(), max(outermost(source, match.end())) + 1, "share")
    source = (ROOT / "src/verifier/audit.rs").read_text("utf-8")
    for match in re.finditer(DIGESTS, source):
        end = end_of(source, match.end())
        yield Check("src/verifier/audit.rs", match.end(), end, "digest", source[end : end_of(source, end + 1)])


def describe(check: Check) -> str:
    source = (ROOT / check.file).read_text("utf-8")
    line = source.count("\n", 0, check.end) + 1
    return f"{check.file}:{line}: {' '.join(source[check.start : check.end].split())[:90]}"


def build(work: Path, checks: list[Check]) -> str:
    """Returns the program that runs the tests."""
    tree = work / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "target", "build", "corpus"))
    (tree / "build").symlink_to(ROOT / "build")
    for file in {check.file for check in checks}:
        source = (ROOT / file).read_text("utf-8")
        own = [(number, check) for number, check in enumerate(checks) if check.file == file]
        insertions = [(check.start, f" crate::{check.switch}({number}, ") for number, check in own]
        insertions += [(check.end, f"{check.extra})") for _, check in own]
        for offset, text in sorted(insertions, reverse=True):
            source = source[:offset] + text + source[offset:]
        (tree / file).write_text(source, "utf-8")
    with (tree / "src/lib.rs").open("a") as library:
        library.write(SWITCH)
    command = ["cargo", "test", "--release", "--locked", "--test", "suite", "--no-run", "--target-dir", "../target"]
    command.append("--message-format=json-render-diagnostics")
    messages = subprocess.run(command, cwd=tree, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return str(next(message for message in map(json.loads, messages) if message.get("executable"))["executable"])


def run(suite: str, test: str, off: str = "") -> subprocess.CompletedProcess[str]:
    command = [suite, "--exact", test, "--nocapture"]
    return subprocess.run(command, env={**os.environ, "OFF": off}, capture_output=True, text=True, check=False)


def main(work: Path, pattern: str) -> int:
    checks = list(find_checks())
    suite = build(work, checks)
    listing = subprocess.run([suite, "--list", *TESTS], check=True, capture_output=True, text=True).stdout
    runs, broken = [], 0
    for test in re.findall(r"(\S+): test", listing):
        start, result = time.monotonic(), run(suite, test)
        if result.returncode != 0:
            print(f"{test} fails with every check on:\n{result.stderr}", flush=True)
            broken += 1
        else:
            runs.append((time.monotonic() - start, test, result.stdout))

    chosen, unnoticed = [number for number, check in enumerate(checks) if pattern in describe(check)], 0
    for number in chosen:
        tests = (test for _, test, output in sorted(runs) if f"<fails {number}>" in output)
        noticing = next((test for test in tests if run(suite, test, str(number)).returncode != 0), None)
        unnoticed += noticing is None
        print(f"{describe(checks[number])}\n    {noticing or 'NO TEST NOTICES'}", flush=True)
    print(f"a test noticed {len(chosen) - unnoticed} of {len(chosen)} checks being switched off")
    return int(unnoticed + broken > 0)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [work, *pattern]:
            sys.exit(main(Path(work), "".join(pattern)))
        case _:
            sys.exit(__doc__)
