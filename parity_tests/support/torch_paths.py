"""Send small tensors down the paths that the torch optimizer keeps for other sizes and devices."""

from optx_torch.step import bucketing, buckets, compiled, fused, stepping, whole

PATHS = ("host", "stacks", "accelerator", "kernel")
"""`kernel` runs the function that is given to the compiler, and `compiled` its result."""


def take(path, monkeypatch):
    """The batches are small enough to cut through some tensors."""
    monkeypatch.setattr(buckets, "_CPU_BATCH", 2048)
    monkeypatch.setattr(buckets, "_ACCELERATOR_BATCH", 2048)
    monkeypatch.setattr(buckets, "_HOST", "none" if path == "accelerator" else "cpu")
    if path == "stacks":
        monkeypatch.setattr(buckets, "_FEWEST_STACKED", 1)
    if path in ("stacks", "kernel", "compiled"):
        monkeypatch.setattr(fused, "applies", lambda bucket: False)
    if path in ("kernel", "compiled"):
        monkeypatch.setattr(buckets, "_LARGE", 2)
        monkeypatch.setattr(buckets, "_WORTH_COMPILING", 2)
        monkeypatch.setattr(compiled, "_has_failed", False)
    if path == "kernel":
        monkeypatch.setattr(compiled, "_compile", lambda kernel, threads: kernel.run)


def call_the_function_itself(monkeypatch):
    """On one whole tensor at a time, with no record, no stack and no kernel."""
    take("host", monkeypatch)
    monkeypatch.setattr(buckets, "_FEWEST_STACKED", 10**9)
    monkeypatch.setattr(whole, "record_of", lambda bucket, shape: None)
    for module in bucketing, buckets, stepping:
        monkeypatch.setattr(module, "reach", lambda algorithm: "anything")
