name: CI
on: [push, pull_request]

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v3
      - name: Make room for LibTorch's three builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/cache@v5
        with:
          path: ~/.cache/torchloop
          key: environments-${{ runner.arch }}-${{ hashFiles('environment.yml', '.ci/*.yml', 'tests/requirements.txt', 'scripts/*.sh') }}
      - run: .ci/run
        shell: bash -el {0}
