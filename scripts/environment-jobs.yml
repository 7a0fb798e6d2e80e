# For ./dev bench --jobs, in a prefix of its own. pip adds bench/jobs/requirements.txt.
dependencies:
  - python=3.12
  - pip
