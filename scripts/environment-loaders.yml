# What ./dev test --full loaders needs from conda-forge, whose PyTorch comes without CUDA. It has a
# prefix of its own, to which pip adds tests/loaders/requirements*.txt.
dependencies:
  - python=3.12
  - pip
  - prometheus_client
  - pytorch-cpu=2.13
  - torchvision=0.28=cpu*
