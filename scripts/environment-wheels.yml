# What builds the wheels and tries them, in a prefix of its own. Its Python is the oldest that the
# client supports.
dependencies:
  - python=3.10
  - pip
  - setuptools>=77
  - wheel>=0.45
