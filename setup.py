from pathlib import Path

from setuptools import find_packages, setup

PEERS = ["torch", "trl>=1.21.1", "datasets", "psutil"]
COLABS = ["ipywidgets>=8.1.9", "matplotlib>=3.11.2"]
ALFWORLD = ["alfworld", "textworld[pddl]>=1.8,<1.9"]  # geopo reaches into that engine's state

setup(
    name="geopo",
    version="0.1.0",
    description="RL post-training of language models in JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.14",
    packages=[*find_packages(include=["geopo", "geopo.*"]), "geopo.configs"],
    package_dir={"geopo.configs": "configs"},
    package_data={"": ["*.html", "*.css", "*.js", "py.typed"], "geopo.models": ["tiny_agent/*"]},
    entry_points={"console_scripts": ["geopo = geopo.cli:main"]},
    install_requires=[
        "bm25s",
        "etils[epath,epy]",
        "filelock",
        "flax>=0.12.13",
        "fsspec",
        "gcsfs",  # For gs:// paths.
        "httpx",
        "huggingface_hub",
        "importlib_resources",  # tensorflow-datasets imports it without declaring it.
        "jax>=0.12.2",
        "jinja2",
        "loky>=3.7",
        "math-verify>=0.9",
        "ml-collections>=1.1",
        "numpy>=2.6",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.13",
        "pebble",
        "plotly>=7.3",
        "pyarrow",
        "rich",
        "safetensors",
        "scipy",
        "tensorboard",
        "tensorflow-datasets>=4.9.10",
        "tensorstore>=0.1.87",
        "transformers>=5.27.1",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "cuda": ["jax[cuda13]"],
        "alfworld": ALFWORLD,
        "colabs": COLABS,
        "datasets": ["datasets"],
        "reasoning-gym": ["reasoning-gym"],
        "wandb": ["wandb"],
        "benchmarks": [*PEERS, "matplotlib"],
        "test": [
            *PEERS,
            *ALFWORLD,
            *COLABS,
            "build",
            "ipykernel",
            "mypy",
            "nbclient",
            "peft",
            "playwright",
            "pytest",
            "pytest-xdist",
            "reasoning-gym",
            "ruff",
            "sentence-transformers",
            "setuptools>=84.2.1",
        ],
    },
)
