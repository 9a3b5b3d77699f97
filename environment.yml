# What training needs. `make env` builds .conda/ from this file; `conda env create` reads it too.
name: contreg
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - torchvision
  - scipy
  - pip
  - pip:
      - -e .
