"""Package metadata. Tested versions are pinned in constraints.txt."""

from pathlib import Path

from setuptools import find_packages, setup

CORE = [
    "chardet>=7.8",
    "click>=8.2.1",
    "cloudpickle>=3",
    "easydict>=1.13",
    "filelock>=3.13",
    "gymnasium[mujoco]>=1.2",
    "h5py>=3.11",
    "lazy_loader>=0.4",
    "matplotlib>=3.10",
    "mujoco>=3.3",
    "numpy>=2",
    "pillow>=11.1",
    "platformdirs>=4",
    "pydantic>=2.11",
    "PyYAML>=6",
    "safetensors>=0.4.5",
    "tabulate>=0.9",
    "tensorboardX>=2.6.2",
    "torch>=2.9",
    "tqdm>=4.66",
]
EXTRAS = {
    "bench": ["transformers>=5.6"],
    "d4rl": ["d4rl>=1.1"],
    "images": ["scikit-learn>=1.5", "transformers>=5.6"],
    "lerobot": ["av>=14", "pyarrow>=16"],
    "llm": ["peft>=0.18", "transformers>=5.6"],
    "metaworld": ["metaworld>=3.1.2"],
    "minari": ["minari[hf]>=0.5.4", "pyarrow>=16"],
    # The client and a local database. The full package would hold pyarrow back.
    "mlflow": ["alembic", "mlflow-skinny>=3.19", "sqlalchemy"],
    "multiagent": ["lbforaging>=2", "mpe2>=1.2", "pettingzoo>=1.28", "rware>=2"],
    # torch 2.9 cannot convert most policies, and the releases since are untested.
    "onnx": ["onnx>=1.24", "onnxruntime>=1.32", "onnxscript>=0.7.2", "torch>=2.13"],
    "optuna": ["optuna>=4"],
    "parquet": ["pyarrow>=16"],
    "pusht": ["gym-pusht>=0.1.8", "zarr>=3.1.6"],
    "ray": ["ray>=2.40"],
    "wandb": ["wandb>=0.32"],
    "zarr": ["zarr>=3.1.6"],
    "dev": [
        "hypothesis",
        "import-linter",
        "mypy",
        "pytest",
        "pytest-xdist",
        "ruff",
        "setuptools>=70.1",
        "types-PyYAML",
        "types-tabulate",
        "types-tqdm",
    ],
}

setup(
    name="dingen",
    version="0.2.0",
    description="Decision making with generative models",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["dingen", "dingen.*", "dizoo", "dizoo.*"]),
    package_data={
        "dingen": ["py.typed", "__init__.pyi", "cli/template/*.txt"],
        "dizoo": ["*/actors/*.safetensors"],
    },
    install_requires=CORE,
    extras_require=EXTRAS,
    entry_points={
        "console_scripts": ["dingen = dingen.cli.main:main"],
        "dingen.plugins": ["dizoo = dizoo.plugin"],
    },
)
