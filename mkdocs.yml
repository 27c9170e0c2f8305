site_name: optx
theme:
  name: material
  font: false
nav:
  - Getting started: index.md
  - Train in Flax: flax.md
  - Compose in optax.chain: optax-chain.md
  - Train in PyTorch: torch.md
  - Trainer, accelerate and Lightning: trainers.md
  - Train in 16 bits: precision.md
  - Fine-tune: fine-tuning.md
  - Scale out in JAX: jax-parallelism.md
  - Scale out in PyTorch: torch-parallelism.md
  - Algorithms: algorithms.md
  - Schedules: schedules.md
  - Write an algorithm: own-algorithms.md
  - Presets and config files: recipes.md
  - Recipe files: recipe-files.md
  - Layouts: layouts.md
  - Pair two models: pairing.md
  - The parity contract: contract.md
  - Move a run: migration.md
  - Find where two models differ: compare.md
  - Find why two runs differ: check.md
  - How the check works: how-the-check-works.md
  - Read a recipe from existing code: reading-recipes.md
  - Commands: commands.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API reference: api.md
exclude_docs: "*.py"
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            separate_signature: true
            show_signature_annotations: true
            heading_level: 2
