# What training needs. `make env` builds .conda/ from this file; `conda env create` reads it too.
name: contreg
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.13
  - detectron2=0.6
  - pytorch>=2.6
  - torchvision
  - scipy
  - pip
  - pip:
      - -e .
