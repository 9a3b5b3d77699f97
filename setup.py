from pathlib import Path

from setuptools import find_packages, setup

# docs/install.md says how to test the lowest versions.
EXTRAS = {
    "yolo": ["ultralytics-opencv-headless>=8.4.138,<8.5"],
    "transformers": ["transformers>=5.16,<6"],
    "onnx": ["onnx", "onnxruntime"],
    "openvino": ["onnx", "onnxruntime", "openvino>=2026.5"],
    "station": [
        "onnxruntime",
        "prometheus-client>=0.20",
        "starlette>=0.49",
        "uvicorn>=0.30",
        "watchfiles>=1.0",
    ],
    "slurm": ["submitit"],
}
EXTRAS["all"] = [requirement for extra in EXTRAS.values() for requirement in extra]
EXTRAS["dev"] = [
    "hypothesis",
    "import-linter",
    "mypy",
    "playwright",  # drives a Chromium or Chrome that is installed
    "psutil",
    "py-rattler>=0.30,<0.31",
    "pytest",
    "pytest-xdist",
    "ruff",
    "types-PyYAML",
]

setup(
    name="contreg_d2",
    version="0.1.0",
    description="Continuity-regularised surface defect detection on Detectron2",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_packages(include=["contreg_d2*"]), "contreg_d2.configs"],
    package_dir={"contreg_d2.configs": "configs"},
    package_data={
        "contreg_d2.configs": ["**/*.yaml"],
        "contreg_d2.report": ["templates/*"],
        "contreg_d2.runtime.station": ["*.html"],
    },
    # Detectron2 is not on PyPI. It comes from environment.yml.
    install_requires=[
        "torch>=2.6",
        "torchvision",
        "defusedxml",
        "filelock",
        "fvcore",
        "huggingface_hub",
        "imagecodecs",
        "jinja2",
        "matplotlib",
        "numpy",
        "opencv-python-headless",
        "pillow",
        "pycocotools",
        "pyyaml",
        "safetensors",
        "scipy",
        "shapely>=2",
        "tabulate",
        "tifffile",
        "timm",
        "tqdm",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["contreg = contreg_d2.commands:main"]},
)
