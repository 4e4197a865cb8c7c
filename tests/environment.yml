# The Python that the tests and the benchmarks' peers run on. PyPI supplies the rest.
name: python
channels:
  - conda-forge
dependencies:
  - pytorch=2.14.1=cpu_mkl*
  - python=3.13
  - torchvision
  - pip
