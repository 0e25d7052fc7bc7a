from pathlib import Path

from setuptools import find_packages, setup

PEERS = ["torch==2.13.0", "trl>=1.21", "datasets", "psutil"]
COLABS = ["ipywidgets>=7.7", "matplotlib>=3.8"]
ALFWORLD = ["alfworld", "textworld[pddl]>=1.8,<1.9"]  # geopo reaches into that engine's state

setup(
    name="geopo",
    version="0.1.0",
    description="RL post-training of language models in JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_packages(include=["geopo", "geopo.*"]), "geopo.configs"],
    package_dir={"geopo.configs": "configs"},
    package_data={"": ["*.html", "*.css", "*.js", "py.typed"], "geopo.models": ["tiny_agent/*"]},
    entry_points={"console_scripts": ["geopo = geopo.cli:main"]},
    install_requires=[
        "bm25s",
        "etils[epath,epy]",
        "filelock",
        "flax>=0.12",
        "fsspec",
        "gcsfs",  # For gs:// paths.
        "httpx",
        "huggingface_hub",
        "importlib_resources",  # tensorflow-datasets imports it without declaring it.
        "jax>=0.10.2,<0.12",  # 0.11 deprecates the back end of the GPU kernels.
        "jinja2",
        "loky>=3.5",
        "math-verify>=0.9",
        "ml-collections>=1.1",
        "numpy>=2",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.12",
        "pebble",
        "plotly>=6",
        "pyarrow",
        "rich",
        "safetensors",
        "scipy",
        "tensorboard",
        "tensorflow-datasets>=4.9.10",
        "tensorstore>=0.1.87",
        "transformers>=5.17",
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
            "setuptools>=69",
        ],
    },
)
