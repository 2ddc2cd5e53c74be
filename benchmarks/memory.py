"""Activation memory of a training step of a two-layer llama with fused attention, by length."""

import models
import report

import compiled_attn  # noqa: F401

if __name__ == "__main__":
    parser = report.parser_for("memory", __doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[3200, 32000])
    options = parser.parse_args()
    steps = (
        models.training_step("llama", models.WORKLOADS["llama"]._replace(batch=1, length=length))
        for length in options.lengths
    )
    sizes = zip(options.lengths, map(models.activation_gib, steps), strict=True)
    report.write([{"tokens": length, "GiB": size} for length, size in sizes], options.out)
