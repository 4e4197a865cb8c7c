name: CI
on: [push, pull_request]

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for LibTorch's three builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
        shell: bash -el {0}
