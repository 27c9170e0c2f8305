"""The sources' config files, and the recipes that they describe."""

from pathlib import Path

from optx import presets

CONFIGS = Path(__file__).parents[1] / "presets/configs"


EXPECTED = {
    "irodori": presets.irodori(
        learning_rate=8e-4,
        lr_scheduler="wsd",
        warmup_steps=100,
        stable_steps=500,
        max_steps=100_000,
    ),
    "echo": presets.echo(learning_rate=8e-4, num_steps=100_000, clip_by_global_norm=1),
    "flasht5": presets.flasht5(learning_rate=8e-4, max_steps=100_000, warmup_steps=10_000),
    "blt": presets.blt(steps=100_000, lr=8e-4, warmup=500, clip=10),
    "modernbert": presets.modernbert(
        optimizer={
            "name": "decoupled_adamw",
            "lr": 8e-4,
            "betas": (0.9, 0.98),
            "eps": 1e-6,
            "weight_decay": 1e-5,
            "filter_bias_norm_wd": True,
        },
        scheduler={"name": "one_minus_sqrt", "alpha_f": 0.001, "t_decay": "100000ba"},
        max_duration="100000ba",
        algorithms={"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 2}},
    ),
}


def clean(name):
    return (CONFIGS / f"{name}.yaml").read_text()
